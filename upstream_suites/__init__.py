"""Runs ExecuTorch's own Qualcomm suites, unchanged, on stock and with etnpu, and lists the differences."""
