"""`etnpu.lower`. `settings`, `progress` and `targets` do not import torch."""
