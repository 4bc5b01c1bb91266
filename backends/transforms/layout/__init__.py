"""Moves, fuses and folds permutes and views."""
