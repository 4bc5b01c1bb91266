from torch import nn

from conformance import modules

NO_LAYERS = "Module", "Parameter", "Sequential", "Container", "Lazy", "Loss", "Options"


def test_every_layer_of_torch_has_a_row_that_runs():
    layers = {name for name in nn.modules.__all__ if not any(part in name for part in NO_LAYERS)} - {
        "RNNBase",
        "RNNCellBase",
    }
    assert layers - modules.ROWS.keys() == set(modules.LEFT_OUT.split())
    for case in (modules.draw(name, 0) for name in modules.ROWS):
        assert case.model(*case.calls[0]) is not None
