"""Attention over a cache: finding it, and the form in which an NPU runs it best."""
