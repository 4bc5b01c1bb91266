"""What a user can do about quantization error, with first what the noise supports."""

from __future__ import annotations

from etnpu._report import wording
from etnpu._report.records import Quantization
from etnpu.exir.backend.backend import Chip

_MOST_LIMITS = 5


def beyond_calibration(sample: str) -> str:
    remedy = "Give a real input as the example, or add it" if "example" in sample else "Add inputs like it"
    return f"The calibration samples pass, and {sample} leaves the ranges that they show. {remedy} to `calibration`."


def by_noise(analysis: Quantization, chip: Chip, *, has_searched: bool = False) -> str:
    noisiest = wording.most_sensitive(analysis, _MOST_LIMITS)
    shares = {
        '8-bit activations. Use `quantize="16a8w"`': sum(op.noise for op in analysis.ops if op.activation_bits == 8),
        '4-bit weights. Use a smaller `block_size`, or `quantize="16a8w"`': _of_weights(analysis, 4),
        '8-bit weights. Use `quantize="16a16w"`': _of_weights(analysis, 8) * ("16a16w" in chip.schemes),
    }
    remedy, share = max(shares.items(), key=lambda item: item[1])
    name = next((op.module or wording.short_op(op.op) for op in noisiest if op.op != "input"), None)
    ways = [f"{share:.0%} of the noise comes from {remedy}."] * (
        share > 0.5 and "16a8w" in chip.schemes and not has_searched
    )
    ways += ['`quantize="auto"` widens only the ops that need it.'] * (not has_searched)
    ways += [f'`keep_float="{name}"` leaves the noisiest op in float.'] * bool(name)
    ways += ["If the result is good enough, ask for less with `tolerance`, `min_sqnr` or a metric."]
    limits = [f"\n  {wording.noise_source(op)}\n    {wording.short_source(op.source)}".rstrip() for op in noisiest]
    return wording.printable(" ".join(ways) + "\nOf its noise:" * bool(limits) + "".join(limits))


def _of_weights(analysis: Quantization, bits: int) -> float:
    return sum(op.weight_noise for op in analysis.ops if op.weight_bits == bits)
