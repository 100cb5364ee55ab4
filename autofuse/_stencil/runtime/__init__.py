"""Loads a build and runs it. Nothing here imports the compiler."""
