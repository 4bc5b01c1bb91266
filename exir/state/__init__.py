"""Buffers that a model writes to. They live in the runtime's planned memory, and delegates read them as inputs."""
