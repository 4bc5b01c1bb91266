"""Quantization annotation for HTP."""
