"""The rules that are about no one backend, one family to a file. A backend's registry includes them after its own."""

import importlib

from etnpu.backends.transforms.ops.registry import SHARED

# Where two families have a rule for one op, the earlier is asked first.
FAMILIES = {
    "composite": "Composite elementwise ops",
    "statistics": "Statistics",
    "moments": "Norms and distances",
    "lookups": "Lookups",
    "pads": "Pads that crop or wrap around",
    "indexing": "Reads and writes by position",
    "transcendental": "Transcendental functions",
    "piecewise": "Functions with steps",
    "scans": "Products and running values",
    "order": "Order statistics, searches and counts",
    "resampling": "Resizes and adaptive pools in one or three dims",
    "windows": "Max pools of any windows",
    "products": "Bilinear layers, bags and experts",
    "recurrent": "Recurrent layers",
    "spectral": "Fourier transforms and complex numbers",
    "views": "Views",
}
for _family in FAMILIES:
    importlib.import_module(f"{__name__}.{_family}")

__all__ = ["FAMILIES", "SHARED"]
