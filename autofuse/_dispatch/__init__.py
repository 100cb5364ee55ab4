"""The decorator, its guards and the hot path."""
