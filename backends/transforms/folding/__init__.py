"""Computes ahead of time what depends on no input."""
