"""torchtitan 0.4's routed experts on `grouped_mlp`. Dispatch and combine stay torchtitan's.

Put `FusedExperts.Config` in the place of `RoutedExperts.Config` in the model's config. Parameters,
sharding and checkpoints do not change.
"""

from dataclasses import dataclass

from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.moe.moe import RoutedExperts

import compat


class FusedExperts(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        if type(self.activation_fn) is not SwiGLU or self.output_postprocess is not None:
            raise ValueError("FusedExperts is for SwiGLU with no postprocessing.")

    def forward(self, x, topk_scores, topk_ids, counts, *, padding_mask_T=None):
        rows, counts, metadata = self.token_dispatcher.dispatch(x, topk_scores, topk_ids, counts)
        gate_up = self.w13.weight.bfloat16().flatten(1, 2).mT  # [E,2,I,H] as [E,H,2I]
        out = compat.grouped_mlp(rows, gate_up, self.w2.weight.bfloat16().mT, counts=counts)
        return self.token_dispatcher.combine(out, metadata, x)
