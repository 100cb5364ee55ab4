"""The loop IR, and the passes over it that make up each target's schedules."""
