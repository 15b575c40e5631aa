"""The commands that a person runs, and the files that they read and write."""
