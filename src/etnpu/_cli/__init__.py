"""The `etnpu` command. Only `work` and what it imports may import torch."""
