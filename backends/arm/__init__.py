"""Arm TOSA, Ethos-U and VGF."""

# First, because importing it while etnpu is installed imports the modules here, and none may be half loaded then.
import executorch.backends.arm  # noqa: F401
