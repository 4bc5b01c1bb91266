"""Where a node came from: the user's module and source line, and the ops it was rewritten from."""

from __future__ import annotations

import os
import re
from typing import Any

import torch
from torch.fx import Node

from etnpu._compat.private.torch import OpOverload

_ORIGINS = "etnpu_origins"
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "debug_handle", "custom")
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*\n?(?P<code>(?! *File ").*)')
_MACHINERY = re.compile(r"<eval_with_key>|.*[/\\](executorch[/\\](backends|exir)|torchao)[/\\]")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_PASSES_THE_CALL_ON = re.compile(r"\((\w+, )?\*args, \*\*\w+\)")
NODE_ID = "etnpu_node_id"


def op_name(target: Any) -> str:
    """The name of an ATen or edge op as skip sets take it, such as `aten.linear.default`."""
    if isinstance(target, OpOverload):
        return str(target)
    return getattr(target, "__name__", str(target))


def source_line(node: Node) -> str | None:
    """`file:line: code` of the innermost frame that is the model's. A model made of torch's modules alone has none."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    frame = next((each for each in reversed(frames) if _is_the_models(each["file"], each["code"])), None)
    return frame and f"{frame['file']}:{frame['line']}: {frame['code'].strip()}".removesuffix(": ")


def _is_the_models(file: str, code: str) -> bool:
    is_wrapper = _LIBRARY.search(file) and _PASSES_THE_CALL_ON.search(code)
    return not (is_wrapper or file.startswith(_TORCH_FOLDER) or _MACHINERY.match(file))


def describe(node: Node) -> str:
    """Names a node for an error or a warning. One that a pass inserted has the line of the op that it serves."""
    line = next(filter(None, map(source_line, (node, *node.users, *node.all_input_nodes))), None)
    return f"node '{node.name}' ({op_name(node.target)})" + (f" at {line}" if line else "")


def get_note(node: Node, key: str) -> Any:
    return node.meta.get("custom", {}).get(key)


def set_note(node: Node, key: str, value: Any) -> None:
    """Stores plain JSON data in `meta["custom"]`, which survives decomposition and re-export. None removes it."""
    # Nodes decomposed from one op share one dict, so it is never edited in place.
    notes = {k: v for k, v in node.meta.get("custom", {}).items() if k != key}
    node.meta["custom"] = notes if value is None else {**notes, key: value}


def origins(node: Node) -> list[str]:
    """The ops that etnpu rewrote into this node. A user's skip of one of them skips the node."""
    return get_note(node, _ORIGINS) or []


def inherit(node: Node, original: Node) -> None:
    """Marks `node` as part of what replaces `original`."""
    node.meta.update({key: original.meta[key] for key in _INHERITED if key in original.meta})
    set_note(node, _ORIGINS, list(dict.fromkeys([*origins(original), op_name(original.target)])))


def node_id(node: Node) -> str:
    """Its name as skip sets take it, which for a piece of a repaired op is that of the op."""
    return replaced_id(node) or node.name


def replaced_id(node: Node) -> str | None:
    return get_note(node, NODE_ID)
