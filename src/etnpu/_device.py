"""A phone on which to run the check. Needs no torch."""

from __future__ import annotations

import dataclasses
import os


@dataclasses.dataclass(frozen=True)
class Device:
    """An Android device that `adb` reaches.

    Args:
        serial: As `adb devices` lists it.
        build_folder: ExecuTorch's build for Android, with `qnn_executor_runner` and the QNN backend in it.
        sdk: Qualcomm's SDK, whose Android libraries go to the device. By default it is `QNN_SDK_ROOT`.
    """

    serial: str
    build_folder: str | os.PathLike[str]
    sdk: str | os.PathLike[str] | None = None
