"""A method: finding its file, running it with its settings, and getting to know it."""
