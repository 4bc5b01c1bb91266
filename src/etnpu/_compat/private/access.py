"""Turns the name of a private attribute into a function. The attribute is looked up in each call, seams and all."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

getter = operator.attrgetter


def setter(name: str) -> Callable[[Any, Any], None]:
    return lambda owner, value: setattr(owner, name, value)


def method(name: str) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
