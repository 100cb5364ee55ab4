"""Runs a Graph on fields that are sharded among several ranks."""
