"""The wrappers of ExecuTorch's entry points."""
