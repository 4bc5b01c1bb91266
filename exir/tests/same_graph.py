"""A lowered program as lines of text, for testing that a speed-up changes nothing."""

import difflib
import hashlib
import re

import torch
from torch.utils._pytree import tree_leaves

# What torch's tracer notes for autograd, Dynamo and Inductor. Nothing in ExecuTorch reads it.
TRACER_META = ("seq_nr", "desc", "eager_input_vals")


def _value(value):
    if not isinstance(value, torch.Tensor):
        return str(value)
    return f"{value.dtype}{list(value.shape)}/{value.stride()}+{value.storage_offset()} grad={value.requires_grad}"


def _digest(data):
    if isinstance(data, torch.Tensor):
        data = data.detach().contiguous().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
    return hashlib.sha1(data).hexdigest() if isinstance(data, bytes) else type(data).__name__


def _first_ancestor(node):
    """The exported node, which the report and ExecuTorch's inspector name."""
    sources, name = node.meta.get("from_node"), None
    while sources:
        sources, name = sources[0].from_node, sources[0].name
    return name


def graph_lines(module):
    for node in module.graph.nodes:
        values = [_value(value) for value in tree_leaves(node.meta.get("val"))]
        yield f"{node.format_node()} -> {values}"
        yield f"  {node.name} comes from {_first_ancestor(node)}"
        meta = {**node.meta, **{f"custom.{key}": note for key, note in node.meta.get("custom", {}).items()}}
        for key in sorted(meta.keys() - {"val", "from_node", "custom", *TRACER_META}):
            is_tracers = key.startswith("custom._torchdynamo") or str(meta[key]).startswith('File "<eval_with_key>')
            if meta[key] is not None and not is_tracers:
                yield re.sub("0x[0-9a-f]+", "", f"  {node.name}.{key} = {meta[key]}")
    for name, child in module.named_children():
        if hasattr(child, "processed_bytes"):
            blob = child.processed_bytes  # HTP's compiler gives different bytes for one graph each time.
            yield f"{name}: {child.backend_id if child.backend_id == 'QnnBackend' else _digest(blob)}"
            yield from program_lines(child.original_module)
        elif isinstance(child, torch.fx.GraphModule):
            yield name
            yield from graph_lines(child)


def program_lines(program):
    lines = [*graph_lines(program.graph_module), *str(program.graph_signature).splitlines()]
    tensors = {**program.state_dict, **program.constants}
    return lines + [f"{name}: {_digest(tensors[name])}" for name in sorted(tensors)]


def differences(program, other):
    """A unified diff, which is empty if the programs are the same."""
    return "\n".join(difflib.unified_diff(program_lines(program), program_lines(other), n=0, lineterm=""))
