"""Whole programs: the entry points, weights and state, copies and provenance."""
