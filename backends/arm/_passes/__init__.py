"""Graph passes for TOSA."""
