"""What makes the ops that no delegate took run on the CPU."""
