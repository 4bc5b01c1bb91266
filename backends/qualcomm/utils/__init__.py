"""What every part of the Qualcomm backend stands on: its libraries, their log and the target."""
