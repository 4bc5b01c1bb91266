"""What a graph proves about values that no sample shows: far positions, large ids, padding, and growing state."""
