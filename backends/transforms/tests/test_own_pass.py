import torch

from etnpu.backends.transforms.rules import DialectEmitter, apply_rules
from etnpu.exir.tests.toy import Fn

aten = torch.ops.aten


def test_a_users_pass_applies_rules_by_op_name():
    def square(node, emit: DialectEmitter):
        base, exponent = node.args
        return emit(aten.mul.Tensor, base, base) if exponent == 2 else None

    x = torch.randn(3)
    module = torch.export.export(Fn(lambda x: x**2 + x**3), (x,)).module()
    assert apply_rules(module, {"pow": square})
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    assert calls == [aten.mul.Tensor, aten.pow.Tensor_Scalar, aten.add.Tensor]
    torch.testing.assert_close(module(x), x**2 + x**3)
    assert not apply_rules(module, {"pow": square})
