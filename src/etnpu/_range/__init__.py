"""Keeps a float model within the range of fp16, by what its samples show."""
