"""What crosses the wire, and all Redis access."""
