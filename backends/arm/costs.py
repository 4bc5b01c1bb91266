"""What ops cost on an Ethos-U in 8 and 16 bits, by Vela's estimates from `benchmarks/ethos.py --ops`."""

from __future__ import annotations

from etnpu.backends.transforms.precision.costs import CostModel

_ON_THE_CPU = 30  # A float op runs there. This only has to be far more than any op on the NPU costs.
_FAMILIES = "layer", "matmul", "norm", "softmax", "movement", "arithmetic", "other"
# Cycles for each element of a result, by family.
_U55 = (0.2, 0.2), (1, 1), (10, 18), (10.5, 10.8), (0.4, 0.5), (6.7, 8.2), (1, 2.2)
_U85 = (0.1, 0.1), (0.6, 1.1), (1.6, 4.1), (5.4, 5.4), (0.6, 1.1), (0.4, 0.4), (0.6, 1.3)


def ethos_costs(name: str) -> CostModel:
    """An NPU's name ends in its products a cycle. Plain TOSA counts as an Ethos-U85 with 256."""
    products = int(name.rpartition("-")[2]) if name.startswith("ethos") else 256
    is_u55 = name.startswith(("ethos-u55", "ethos-u65"))
    return CostModel(
        per_product=(1 / products, 2 / products, 1),
        per_weight=(1, 1, 1) if is_u55 else (0.1, 0.3, 1),  # The U55 reads them from flash.
        per_element={family: (*rates, _ON_THE_CPU) for family, rates in zip(_FAMILIES, _U55 if is_u55 else _U85)},
        per_converted_element=1 if is_u55 else 0.4,
    )
