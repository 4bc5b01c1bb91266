"""A lowered program as lines of text, for testing that a speed-up changes nothing."""

import hashlib

import torch
from torch.utils._pytree import tree_leaves

# The keys that passes, builders and debugging tools read, other than "val".
META = ("debug_handle", "stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "delegation_tag")


def _value(value):
    if not isinstance(value, torch.Tensor):
        return str(value)
    return f"{value.dtype}{list(value.shape)}/{value.stride()}+{value.storage_offset()} grad={value.requires_grad}"


def _digest(data):
    if isinstance(data, torch.Tensor):
        data = data.detach().contiguous().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
    return hashlib.sha1(data).hexdigest() if isinstance(data, bytes) else type(data).__name__


def graph_lines(module):
    for node in module.graph.nodes:
        values = [_value(value) for value in tree_leaves(node.meta.get("val"))]
        yield f"{node.format_node()} -> {values}"
        yield from (f"  {node.name}.{key} = {node.meta[key]}" for key in META if node.meta.get(key))
    for name, child in module.named_children():
        if hasattr(child, "processed_bytes"):
            blob = child.processed_bytes  # HTP's compiler gives different bytes for one graph each time.
            yield f"{name}: {len(blob) if child.backend_id == 'QnnBackend' else _digest(blob)}"
            yield from program_lines(child.original_module)
        elif isinstance(child, torch.fx.GraphModule):
            yield name
            yield from graph_lines(child)


def program_lines(program):
    lines = [*graph_lines(program.graph_module), *str(program.graph_signature).splitlines()]
    tensors = {**program.state_dict, **program.constants}
    return lines + [f"{name}: {_digest(tensors[name])}" for name in sorted(tensors)]
