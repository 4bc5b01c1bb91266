"""Where attention costs Ethos-U85 less one head at a time.

Vela estimates several times fewer cycles for a batch of sequences or windows, and no gain for a batch of one.
"""

from __future__ import annotations

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from etnpu.backends.transforms.split_heads import Attention, SplitHeadsPass

MOST_HEADS = 16  # Each head repeats the ops of a softmax, which every later pass and Vela must then visit.


class SplitTosaHeadsPass(SplitHeadsPass):
    """Runs after the propagation that is its `rules`, and runs that again to merge the views that it adds."""

    transposes_each_head = False

    def call(self, graph_module: GraphModule) -> PassResult:
        result = super().call(graph_module)
        if result.modified:
            self.rules.call(graph_module)
        return result

    def pays(self, attention: Attention) -> bool:
        return attention.heads.rows > 1 and attention.heads.number <= MOST_HEADS
