"""Let a call's Python run as it is, while its tensor operators wait to run as one function."""
