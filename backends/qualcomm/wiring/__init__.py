"""What each feature adds to QNN's tables."""
