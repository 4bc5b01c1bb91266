"""What an op costs on HTP in each format: round figures from the compiler's estimates of single ops for SA8255."""

from __future__ import annotations

from etnpu.backends.transforms.precision.costs import CostModel

# For 8-bit activations, 16-bit activations and fp16.
HTP_COSTS = CostModel(
    per_product=(1 / 10_000, 1 / 4000, 1 / 1800),
    per_weight=(0.029, 0.031, 0.14),
    per_element={
        "layer": (0.05, 0.1, 0.2),
        "matmul": (0.6, 2.0, 0.8),
        "norm": (0.6, 1.9, 0.85),
        "softmax": (1.7, 3.9, 0.75),
        "movement": (0.05, 0.1, 0.1),
        "arithmetic": (0.2, 0.3, 0.4),
        "other": (0.1, 0.35, 1.0),
    },
    per_converted_element=0.4,
)
