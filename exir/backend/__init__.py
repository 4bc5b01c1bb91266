"""What every NPU backend shares: its protocol, the uses of the partition search, and the handling of faults."""
