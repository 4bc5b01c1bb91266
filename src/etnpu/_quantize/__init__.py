"""Post-training quantization: good defaults, and the search for the cheapest mix of formats."""
