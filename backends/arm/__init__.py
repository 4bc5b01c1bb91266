"""Arm TOSA, Ethos-U and VGF."""
