"""The tracing front end: runs a Python function on symbols, and records an expression graph."""
