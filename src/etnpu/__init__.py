"""Makes ExecuTorch lower PyTorch models to NPUs whole, right and fast. Importing it changes nothing.

PYTEST_DONT_REWRITE, or pytest warns about its plugin's package under `etnpu run -m pytest`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etnpu._device import Device
    from etnpu._errors import CheckError, CompilerCrashError, InputError
    from etnpu._inputs import call
    from etnpu._install import install, installed, uninstall
    from etnpu._llm.entry import lower_llm
    from etnpu._lower.entry import lower
    from etnpu._report.collect import report
    from etnpu._verify.check import verify

__all__ = [
    "CheckError",
    "CompilerCrashError",
    "Device",
    "InputError",
    "call",
    "install",
    "installed",
    "lower",
    "lower_llm",
    "report",
    "uninstall",
    "verify",
]

# Each name is imported on first use, so that `etnpu --help` and the idle pytest plugin never load torch.
_HOMES = {
    "CheckError": "etnpu._errors",
    "CompilerCrashError": "etnpu._errors",
    "Device": "etnpu._device",
    "InputError": "etnpu._errors",
    "call": "etnpu._inputs",
    "lower": "etnpu._lower.entry",
    "lower_llm": "etnpu._llm.entry",
    "install": "etnpu._install",
    "installed": "etnpu._install",
    "uninstall": "etnpu._install",
    "report": "etnpu._report.collect",
    "verify": "etnpu._verify.check",
}

if not TYPE_CHECKING:  # Type checkers would let any name through.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'etnpu' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
