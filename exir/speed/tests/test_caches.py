"""Whatever a speed-up keeps, it notices when that is edited in place."""

import copy
import pickle

import pytest
import torch
from executorch import exir
from executorch.exir.pass_base import ExportPass
from torch import nn
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import symbolic_trace

from etnpu._compat.executorch_1_6 import speed
from etnpu._compat.seam import applied
from etnpu.exir.speed.attribute_names import ResumedNames
from etnpu.exir.tests.same_graph import differences
from etnpu.exir.tests.toy import Fn

aten = torch.ops.aten
NEW_SPEC = InputSpec(InputKind.PARAMETER, TensorArgument("p_new"), "new")

SIGNATURE_EDITS = {
    "append": lambda signature: signature.input_specs.append(NEW_SPEC),
    "delete": lambda signature: signature.input_specs.pop(0),
    "replace a spec": lambda signature: signature.input_specs.__setitem__(0, NEW_SPEC),
    "reorder": lambda signature: signature.input_specs.reverse(),
    "replace the list": lambda signature: setattr(signature, "input_specs", [NEW_SPEC]),
    "kind": lambda signature: setattr(signature.input_specs[0], "kind", InputKind.CONSTANT_TENSOR),
    "target": lambda signature: setattr(signature.input_specs[0], "target", "other"),
    "rename": lambda signature: signature.replace_all_uses("p_weight", "renamed"),
}


def tables(signature):
    return signature.parameters, dict(signature.inputs_to_parameters), signature.lifted_tensor_constants


@pytest.fixture(scope="module")
def linear():
    return torch.export.export(nn.Linear(2, 2), (torch.randn(1, 2),))


@pytest.mark.parametrize("edit", SIGNATURE_EDITS)
def test_signature_tables_follow_an_edit(linear, edit):
    signature = copy.deepcopy(linear.graph_signature)
    with applied(speed.signature_cache()):
        before = tables(signature)
        assert signature.inputs_to_parameters is signature.inputs_to_parameters
        SIGNATURE_EDITS[edit](signature)
        after = tables(signature)
    assert before != after == tables(signature)


def test_an_edit_to_a_spec_that_replaced_an_equal_one_is_noticed(linear):
    signature = copy.deepcopy(linear.graph_signature)
    with applied(speed.signature_cache()):
        tables(signature)
        signature.input_specs[0] = copy.deepcopy(signature.input_specs[0])
        tables(signature)
        signature.input_specs[0].target = "other"
        assert signature.parameters[0] == "other"


def test_a_shared_table_cannot_be_edited(linear):
    with applied(speed.signature_cache()), pytest.raises(TypeError):
        linear.graph_signature.inputs_to_parameters["p_weight"] = "other"


@pytest.mark.parametrize(
    "use",
    [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), symbolic_trace],
    ids=["call", "deepcopy", "pickle", "trace"],
)
def test_deferred_code_is_that_of_the_last_recompile(use):
    module, x = symbolic_trace(lambda x: torch.sin(x)), torch.randn(3)
    [node] = module.graph.find_nodes(op="call_function", target=torch.sin)
    with applied(speed.deferred_code()):
        for function in (torch.cos, torch.tanh):
            node.target = function
            module.recompile()
            assert torch.equal(use(module)(x), function(x))
        node.target = torch.exp
        module.recompile()
    assert torch.equal(use(module)(x), x.exp())
    assert "exp" in module.code


def _retarget(node):
    node.target = aten.sum.dim_IntList


def _change_argument(node):
    node.update_arg(1, [1])


def _change_argument_and_value(node):
    node.update_arg(1, [1])
    node.meta["val"] = node.args[0].meta["val"].mean([1])


def _insert_in_place_op(node):
    [user] = node.users
    with node.graph.inserting_after(node):
        write = node.graph.call_function(aten.relu_.default, (node,))
    write.meta.update(node.meta)
    user.replace_input_with(node, write)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("edit", [_retarget, _change_argument, _change_argument_and_value, _insert_in_place_op])
def test_a_program_edited_between_two_decompositions_is_decomposed_as_edited(edit):
    program = torch.export.export(Fn(lambda x: x.mean([0]).sin()), (torch.randn(3, 4),))

    def decompose_twice():
        functional = program.run_decompositions({})
        edit(*functional.graph.find_nodes(op="call_function", target=aten.mean.dim))
        functional.graph_module.recompile()
        return functional.run_decompositions({})

    with applied(speed.templated_decomposition()):
        fast = decompose_twice()
    assert not differences(decompose_twice(), fast)


def test_a_retrace_follows_edited_arguments_and_ignores_stale_values():
    program = torch.export.export(Fn(lambda x: x.sum([0]).sin()), (torch.randn(3, 4),))
    module = exir.to_edge(program).exported_program().graph_module
    with applied(speed.remembered_retrace()):
        module = ExportPass()(module).graph_module
        _, total, *_ = module.graph.nodes
        total.update_arg(1, [1])
        module = ExportPass()(module).graph_module
    _, total, sine, _ = module.graph.nodes
    assert total.meta["val"].shape == sine.meta["val"].shape == (3,)


def test_equal_calls_do_not_share_a_tensor():
    """Passes and memory planning tell values apart by identity and by storage."""
    program = torch.export.export(Fn(lambda x: x.sin().sin().sin()), (torch.randn(3),))
    with applied(speed.remembered_retrace()):
        module = ExportPass()(program.graph_module).graph_module
    values = [node.meta["val"] for node in module.graph.nodes if node.op != "output"]
    assert len({value.untyped_storage()._cdata for value in values}) == 4


def test_a_resumed_name_search_skips_names_taken_meanwhile():
    module, free_name = nn.Module(), ResumedNames().namer("a.b")
    assert free_name(module) == free_name(module) == "a_b0"
    module.a_b0 = module.a_b1 = 1
    assert (free_name(module), free_name(nn.Module())) == ("a_b2", "a_b0")
