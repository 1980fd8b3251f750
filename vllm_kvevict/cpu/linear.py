"""Weights packed once into the layout that oneDNN multiplies fastest."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

TYPICAL_BATCH = 32


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _multiply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, layer.packed_weight, bias, "none", [], "")


def pack_weights(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, LinearBase | ParallelLMHead) and _can_pack(layer.weight.dtype):
            weight = layer.weight.data
            layer.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH)
            layer.quant_method.apply = _multiply
            if isinstance(layer, LinearBase):  # the head's weight may also be the embedding
                layer.weight.data = weight.new_empty(0)
