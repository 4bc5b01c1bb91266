"""Arm's tagging on random quantized edge graphs, beside stock's. They are built directly, since export is slow."""

import collections
import copy
from types import SimpleNamespace

import pytest
import torch
from executorch.backends.arm.common.annotation_meta import ArmAnnotationInfo
from executorch.backends.arm.constants import DEQUANT_PER_TENSOR_OP as DQ, QUANT_PER_TENSOR_OP as Q
from executorch.backends.arm.tosa import partitioner as stock
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.exir.backend.utils import WhyNoPartitionReporter
from executorch.exir.dialects._ops import ops
from hypothesis import given, settings, strategies as st
from torch._subclasses import FakeTensorMode
from torch.export import ExportGraphSignature
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.partitioner import Partition

from etnpu.backends.arm._passes.duplicate_dequantize import duplicate_dequantize
from etnpu.backends.arm.tosa.partitioner import TAG, tag_module
from etnpu.exir.graph.reasons import cpu_reason
from etnpu.exir.validation import find_cycle

aten = ops.edge.aten
ENCODING = (0.1, 0, -128, 127, torch.int8)
COMPUTE = (aten.abs.default, aten.add.Tensor, aten.maximum.default)
CLONE = ops.edge.dim_order_ops._clone_dim_order.default
with FakeTensorMode():
    FLOATS, INTEGERS = torch.empty(2, 2), torch.empty(2, 2, dtype=torch.int8)

# A step is an op, how far back each of its two operands is, and whether it shares their DQs with earlier users.
KINDS = ["abs", "add", "add", "cpu", "cpu", "clone", "decomposed"]
steps = st.lists(
    st.tuples(st.sampled_from(KINDS), st.integers(1, 5), st.integers(1, 5), st.booleans()), min_size=1, max_size=14
)


def build(steps):
    graph = Graph()

    def emit(op, *args, quantized=True):
        node = graph.call_function(op, args)
        node.meta["val"] = INTEGERS if op is Q else FLOATS
        node.meta["custom"] = {ArmAnnotationInfo.CUSTOM_META_KEY: {"quantized": quantized}}
        return node

    def read(back, shared):
        value = values[-back % len(values)]
        return next(iter(value.users)) if shared and value.users else emit(DQ, value, *ENCODING)

    inputs = [graph.placeholder(name) for name in "xy"]
    for node in inputs:
        node.meta["val"] = FLOATS
    values = [emit(Q, node, *ENCODING) for node in inputs]
    for kind, first, second, shared in steps:
        x = read(first, shared)
        if kind == "cpu":
            result = emit(aten.cumprod.default, x, 0, quantized=False)
        elif kind == "add":
            result = emit(aten.add.Tensor, x, read(second, shared))
        elif kind == "decomposed":  # One half is ready before the other, and no Q lies between them.
            result = emit(aten.maximum.default, emit(CLONE, x), read(second, shared))
        else:
            result = emit(CLONE if kind == "clone" else aten.abs.default, x)
        values.append(emit(Q, result, *ENCODING))
    graph.output([emit(DQ, value, *ENCODING) for value in values if not value.users])
    return GraphModule(torch.nn.Module(), graph)


def partitioner_for(profile):
    spec = TosaCompileSpec("TOSA-1.0+INT" if profile == "int" else "TOSA-1.0+INT+FP")
    if profile == "preserve_io":
        spec._set_preserve_io_quantization(True)
    return stock.TOSAPartitioner(spec)


def tagged(tag, partitioner, module):
    program = SimpleNamespace(graph_module=module, graph_signature=ExportGraphSignature([], []))
    tags = tag(partitioner, module, program, WhyNoPartitionReporter())
    partitions = collections.defaultdict(list)
    for node in module.graph.nodes:
        if TAG in node.meta:
            partitions[node.meta[TAG]].append(node)
    return tags, partitions


def compute_names(partitions):
    return {node.name for nodes in partitions.values() for node in nodes if node.target in COMPUTE}


def assert_stock_would_accept(partitioner, module, partitions, profile):
    assert find_cycle(module.graph, partitions.values()) is None
    for tag, nodes in partitions.items():
        if profile != "mixed":
            partitioner._detag_boundary_nodes(module, tag, WhyNoPartitionReporter(), profile == "int")
        assert all(node.meta.get(TAG) == tag for node in nodes)
        assert not stock._is_computation_free_partition(nodes)
        assert not partitioner._partition_has_invalid_uint8(Partition(nodes=nodes), tag)


def is_wired(node, nodes):
    """Whether `node` holds an input of the partition, unchanged."""
    source = node
    while source in nodes and source.target in (Q, DQ, CLONE):
        source = source.args[0]
    return source not in nodes and source.meta["val"] is node.meta["val"]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("profile", ["int", "mixed", "preserve_io"])
@settings(max_examples=120)
@given(steps)
def test_partitions_are_valid_whole_and_no_worse_than_stock(profile, steps):
    partitioner, module = partitioner_for(profile), build(steps)
    stock_module = copy.deepcopy(module)
    duplicate_dequantize(module.graph)
    tags, partitions = tagged(tag_module, partitioner, module)

    assert set(tags) == set(partitions)
    assert_stock_would_accept(partitioner, module, partitions, profile)
    for node in module.graph.nodes:
        assert (cpu_reason(node) is not None) == (node.op == "call_function" and TAG not in node.meta)
        if node.target in COMPUTE:  # All are on the NPU, with their DQs and Q.
            assert {n.meta.get(TAG) for n in (*node.all_input_nodes, *node.users)} == {node.meta[TAG]}
    for nodes in partitions.values():
        assert not any(is_wired(node, nodes) for node in nodes if set(node.users) - set(nodes))

    theirs = tagged(stock.TOSAPartitioner._tag_module, partitioner, stock_module)[1]
    # Where stock loses ops to the CPU, or cuts one from its DQ, it can get by with fewer delegates.
    whole = all(
        source.meta.get(TAG) == tag
        for tag, nodes in theirs.items()
        for node in nodes
        if node.target in (*COMPUTE, CLONE)
        for source in node.all_input_nodes
    )
    if whole and compute_names(theirs) == compute_names(partitions):
        assert find_cycle(stock_module.graph, theirs.values()) or len(partitions) <= len(theirs)


@settings(max_examples=150)
@given(steps)
def test_shared_dequantize_ops_still_give_valid_partitions(steps):
    """`backend_api.to_backend` takes a program as it is, so nothing gives each user a DQ."""
    partitioner, module = partitioner_for("int"), build(steps)
    tags, partitions = tagged(tag_module, partitioner, module)
    assert set(tags) == set(partitions)
    assert_stock_would_accept(partitioner, module, partitions, "int")


@settings(max_examples=40)
@given(steps)
def test_duplicating_dequantize_ops_keeps_the_values_and_is_idempotent(steps):
    module, inputs = build(steps), (torch.randn(2, 2), torch.randn(2, 2))
    wanted = module(*inputs)
    duplicate_dequantize(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*inputs), wanted, rtol=0, atol=0)
    assert not duplicate_dequantize(module.graph)
