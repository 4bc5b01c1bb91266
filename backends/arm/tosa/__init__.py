"""Partitioning for TOSA."""
