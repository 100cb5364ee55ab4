"""Rewrites of a lowered Program that save arithmetic."""
