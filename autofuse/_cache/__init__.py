"""Winners on disk."""
