"""The seams for ExecuTorch 1.6."""
