"""Lowers programs that nobody chose, runs them, and compares them with eager PyTorch."""
