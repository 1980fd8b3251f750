"""How a layer turns queries and keys into attention."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class AttentionRule:
    """A softmax over scaled products. Scoring, the uneven kernel and the audit all follow it."""

    scale: float

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """In plain torch, for `[heads, tokens, head_size]`. `visible` is by KV head."""
        mask = visible.to(queries.device).repeat_interleave(len(queries) // len(keys), 0)
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=self.scale, enable_gqa=True
        )
