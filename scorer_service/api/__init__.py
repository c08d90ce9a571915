"""The Python API. The commands that ask questions are built on it."""
