"""What makes lowering linear in the size of the graph. None of it changes a result."""
