"""Makes ExecuTorch lower PyTorch models to NPUs whole, right and fast. Importing it changes nothing."""

from etnpu._install import install, installed, uninstall

__all__ = ["install", "installed", "uninstall"]
