"""Where etnpu reaches into ExecuTorch, torch and torchao."""
