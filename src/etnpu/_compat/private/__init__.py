"""The private names of ExecuTorch and torch that etnpu uses. No other folder spells one."""
