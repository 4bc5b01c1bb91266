"""Runs a pass on an exported graph and compares it with eager."""

import contextlib
import copy
import logging
import tempfile

import torch
from torch.utils._pytree import tree_leaves

from etnpu.backends.transforms.rewrite.driver import logger
from etnpu.exir.tests.toy import Fn


def rewritten(model, inputs, *passes, **export_options):
    model = model if isinstance(model, torch.nn.Module) else Fn(model)
    module = torch.export.export(copy.deepcopy(model), copy.deepcopy(inputs), **export_options).module(
        check_guards=False
    )
    for rewrite in passes:
        rewrite(module)
    module.graph.lint()
    assert not any(rewrite(module).modified for rewrite in passes), "a second run must find nothing to do"
    return module


def assert_same(model, module, inputs, **tolerances):
    """The same outputs, and the same writes to the inputs. Exact unless told otherwise."""
    ours, eager = copy.deepcopy(inputs), copy.deepcopy(inputs)
    got, wanted = tree_leaves(module(*ours)), tree_leaves(model(*eager))
    torch.testing.assert_close([*got, *ours], [*wanted, *eager], **(tolerances or {"rtol": 0, "atol": 0}))


def calls(module):
    return [node for node in module.graph.nodes if node.op == "call_function"]


def op_names(module):
    return [node.target.__name__.partition(".")[0] for node in calls(module)]


@contextlib.contextmanager
def firings():
    """Yields a set, which gets the name of each rule that rewrites, refuses or hides a node.

    Ops are checked in a forked child, whose rules arrive through a file when the block ends.
    """
    fired, handler, level = set(), logging.Handler(), logger.level
    with tempfile.TemporaryFile("a+", buffering=1) as names:
        handler.emit = lambda record: (fired.add(record.rule), print(record.rule, file=names))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            yield fired
        finally:
            logger.setLevel(level)
            logger.removeHandler(handler)
            names.seek(0)
            fired.update(names.read().split())
