"""From scores to survivors. This is the only place where protection is enforced."""

import torch
from torch import Tensor


def rank(scores: Tensor, forced: Tensor, absent: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each head's entries, best first. All tensors are `[..., tokens]`.

    Forced entries come first and absent ones last, whatever the scores hold: infinities and NaN
    are made finite before those two are set apart. Of equal scores the later entry wins.

    Returns the sorted scores and the index of each entry.
    """
    lowest = torch.finfo(torch.float32).min
    scores = scores.float().nan_to_num(lowest)
    scores = scores.masked_fill(forced, torch.inf).masked_fill_(absent, -torch.inf)
    ranked, order = scores.flip(-1).sort(dim=-1, descending=True, stable=True)
    return ranked, scores.shape[-1] - 1 - order


def check_counts(counts: Tensor, ranked: Tensor, capacity: int) -> None:
    """Refuse uneven counts `[requests, layers, kv_heads]` that break a guarantee."""
    fits = (counts >= ranked.isposinf().sum(-1)) & (counts <= (~ranked.isneginf()).sum(-1))
    if not (fits.all() and (counts.sum((1, 2)) == capacity * counts[0].numel()).all()):
        raise RuntimeError(
            "A policy's counts must average the capacity, cover each head's protected entries "
            "and not exceed what it holds."
        )


def top(order: Tensor, counts: Tensor) -> Tensor:
    """The best `counts[...]` entries of each head, ascending, padded on the left with -1."""
    width = int(counts.max())
    unwanted = torch.arange(width, device=order.device) >= counts[..., None]
    return order[..., :width].masked_fill(unwanted, -1).sort(-1).values
