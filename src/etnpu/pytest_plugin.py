"""`pytest --etnpu` runs an unchanged suite with etnpu installed. Without the flag, nothing more is imported."""

from __future__ import annotations

import contextlib
import warnings

import pytest

import etnpu


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("etnpu").addoption("--etnpu", action="store_true", help="run the tests with etnpu installed")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may lower a model as it is imported."""
    if getattr(early_config.known_args_namespace, "etnpu", False):
        _install_for(early_config)


def pytest_configure(config: pytest.Config) -> None:
    """The hook above is not called where a conftest is what loads this plugin."""
    if config.getoption("etnpu"):
        _install_for(config)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return ["etnpu: installed"] if config.getoption("etnpu") else []


def _install_for(config: pytest.Config) -> None:
    from etnpu._backends import backend_of_delegate
    from etnpu._compat.seam import SeamError

    stack = contextlib.ExitStack()
    try:
        # Importing ExecuTorch warns of deprecations, which a suite run with `-W error` did not ask for.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            stack.enter_context(etnpu.installed())
    except SeamError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(stack.close)

    # ExecuTorch's suites collect their QNN tests only where QNN_SDK_ROOT is set.
    with contextlib.suppress(ImportError, RuntimeError):
        backend_of_delegate("QnnBackend").load_runner()  # type: ignore[union-attr]
