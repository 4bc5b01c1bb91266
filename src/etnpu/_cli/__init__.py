"""The `etnpu` command. Only `pipeline` and what it imports may import torch."""
