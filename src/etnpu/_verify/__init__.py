"""Runs a lowered program on the desktop, compares it with eager PyTorch, and finds the op at fault."""
