"""Says what to install when the Arm extra is asked for and absent."""

from __future__ import annotations

import importlib.util


def require_arm(*modules: str) -> None:
    for module in ("tosa_serializer", *modules):
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(
                f"Arm targets need Arm's tools, and {module} is not installed. Run `pip install 'etnpu[arm]'`.",
                name=module,
            )
