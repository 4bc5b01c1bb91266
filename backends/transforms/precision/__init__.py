"""Rewrites for the number formats of NPUs: folding scales, retyping bfloat16, and finding masks."""
