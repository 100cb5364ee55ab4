"""The race: build each candidate, check it against eager and time it."""
