"""Turns sample inputs, as users hold and save them, into calls of a program."""
