"""HTTP clients and servers, and the addresses that they use."""
