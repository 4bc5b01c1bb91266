"""Strided views and high ranks, as slices, reshapes and permutes."""
