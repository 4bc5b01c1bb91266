import pytest
from executorch.backends.qualcomm.qnn_preprocess import QnnBackend


class QnnOps(list):
    """The types of the ops handed to QNN, in order. `graph` is that of the last delegate, as the builders got it."""

    graph = None


@pytest.fixture
def qnn_ops(installed, monkeypatch):
    build, types = QnnBackend._build_op_wrappers, QnnOps()

    def recording(program, *args, **kwargs):
        ops = build(program, *args, **kwargs)
        types.extend(op.GetOpWrapper().GetOpConfig()["typeName"] for op in ops)
        types.graph = program.graph
        return ops

    with monkeypatch.context() as patch:
        patch.setattr(QnnBackend, "_build_op_wrappers", staticmethod(recording))
        yield types
