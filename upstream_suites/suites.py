"""Where ExecuTorch's suites are, and how each takes its flags."""

from __future__ import annotations

import functools
import gc
import importlib.metadata
import random
import sys
import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import pytest

from upstream_suites.forking import ForkEachTest
from upstream_suites.journal import Journal

SUITES = ("operators", "rework", "cross_backend")
OPERATOR_CLASSES = ("TestQNNFloatingPointOperator", "TestQNNQuantizedOperator")
TESTS = Path("backends/qualcomm/tests")
REWORK_OPS = TESTS / "rework/htp/op/v68/test.py"
# The rework tests import their models and helpers from the wheel, so the fixtures come from there too.
REWORK_FIXTURES = [f"executorch.backends.qualcomm.tests.rework.{name}" for name in ("conftest", "htp.conftest")]
CROSS_BACKEND = Path("backends/test/suite")
CROSS_BACKEND_FIXTURES = "executorch.backends.test.suite.conftest"
QNN_FLOWS = ("qnn", "qnn_16a8w", "qnn_8a8w")  # The first is fp16.

_PYTEST_OPTIONS = [
    *("--quiet", "--no-header", "--no-summary", "--capture=no", "--tb=native", "--disable-warnings", "--assert=plain"),
    *("--noconftest", "--config-file=/dev/null", "--import-mode=importlib", "-p", "no:cacheprovider"),
]


def run_suite(
    suite: str,
    side: str,
    journal: Journal,
    *,
    checkout: Path | None,
    flags: list[str],
    select: Callable[[list[str]], list[str]],
    timeout: float,
) -> int:
    """Runs the selected tests in this process's forks, and returns pytest's exit code for collecting them."""
    import etnpu
    from etnpu.backends.qualcomm.utils.sdk import ensure_sdk

    ensure_sdk()  # Stock needs Qualcomm's libraries too.
    if side == "etnpu":
        etnpu.install()

    def before_all(item: pytest.Item) -> None:
        if suite == "operators":
            with mock.patch.object(sys, "argv", [str(item.path), *flags]):
                item.module.setup_environment()
        _warm_up()

    wheel = Path(str(importlib.metadata.distribution("executorch").locate_file("executorch")))
    if suite == "cross_backend":
        folder = wheel / CROSS_BACKEND
        arguments = [f"--rootdir={folder}", f"{folder}/operators", f"{folder}/models", f"-p{CROSS_BACKEND_FIXTURES}"]
        arguments += ["-m", " or ".join(f"flow_{flow}" for flow in QNN_FLOWS)]
    elif suite == "operators":
        folder = wheel / TESTS
        arguments = [f"--rootdir={folder}", *(f"{folder}/test_qnn_delegate.py::{name}" for name in OPERATOR_CLASSES)]
    else:
        file = checkout / REWORK_OPS
        arguments = [f"--rootdir={file.parents[2]}", str(file), *(f"-p{name}" for name in REWORK_FIXTURES), *flags]
    plugin = ForkEachTest(journal, select, timeout, before_all, _before_each)
    return pytest.main([*_PYTEST_OPTIONS, *arguments], plugins=[plugin])


def _before_each(test: str) -> None:
    """Gives a test the same random weights and inputs on both sides."""
    import numpy
    import torch

    torch.set_num_threads(1)  # Renews the pool after the fork. Autograd's threads would race to, and abort.
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(zlib.crc32(test.encode()))


def _warm_up() -> None:
    """Pays once for what export, the quantizer and HTP's compiler import and build on first use."""
    import torch
    import torch.testing._internal.common_utils
    from executorch.backends.qualcomm import export_utils as qnn

    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    gc.freeze()  # As in the forks, so that none has to find that out.
    inputs = (torch.ones(1, 2),)
    model = torch.export.export(torch.nn.Sequential(torch.nn.Linear(2, 2)), inputs, strict=True).module()
    model = qnn.prepare_pt2e(model, qnn.make_quantizer(soc_model="SM8650"))
    model(*inputs)
    options = qnn.generate_htp_compiler_spec(use_fp16=False)
    specs = qnn.generate_qnn_executorch_compiler_spec(qnn.QcomChipset.SM8650, options)
    qnn.to_edge_transform_and_lower_to_qnn(qnn.convert_pt2e(model), inputs, specs).to_executorch()
    remember_registry_scans()


def remember_registry_scans() -> None:
    """On each decomposition, torch asks the same questions about every op. That is half of a small test's time."""
    from torch._export import utils

    mock.patch.object(utils, "_materialize_cpp_cia_ops", lambda: None).start()  # It fills a cache that is now full.
    mock.patch.object(utils, "_check_valid_to_preserve", functools.cache(utils._check_valid_to_preserve)).start()
    mock.patch("torch._ops.Callable", typing.Callable).start()  # This one caches the annotations of each py_impl.
    utils._collect_all_valid_cia_ops()
