"""Other people's machines: joining a run with an invite, and the TLS proxy that they connect to."""
