"""What Arm's passes, partitioner and compiler all need."""
