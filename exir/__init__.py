"""Backend-neutral lowering: partitioning, repair of what stays on the CPU, and speed."""
