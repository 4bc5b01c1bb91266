"""`etnpu.lower`. `settings` and `progress` do not import torch."""
