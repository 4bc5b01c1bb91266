"""What ExecuTorch's CPU kernels get wrong or fail on, for the ops that no delegate took."""
