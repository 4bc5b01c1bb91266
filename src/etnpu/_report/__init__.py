"""What a lowering delegated, what it left on the CPU, and why."""
