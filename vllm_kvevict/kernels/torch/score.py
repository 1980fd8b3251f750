"""Lists each segment's entries in torch. Their policy then scores them."""

import torch

from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.ragged import RaggedBatch
from vllm_kvevict.kernels.torch.metadata import Metadata
from vllm_kvevict.kernels.torch.support import Tile


def list_entries(layers: CachedLayers, batch: RaggedBatch, tile: Tile) -> None:
    """Fill in the tile's positions, rows, memory and segment lengths."""
    task = tile.task
    kept = task.kept
    metadata = Metadata(layers, tile.layers, kept, task.metadata_pages)
    num_implicit = min(kept.num_implicit, kept.mean_count)
    num_listed = torch.full_like(metadata.header[..., 1], kept.num_listed)
    num_listed = (metadata.header[..., 1] if kept.uneven else num_listed).flatten().long()
    lengths = num_implicit + num_listed + task.num_added
    batch.segments[tile.segments, c.LENGTH] = lengths
    batch.segments[tile.segments, c.START] = tile.entries.start + lengths.cumsum(0) - lengths
    batch.segments[tile.segments, c.NUM_OLD] = num_implicit + num_listed
    index = tile.index_in_segment(lengths)
    num_old = (num_implicit + num_listed).repeat_interleave(lengths)

    # An entry that is not listed lies in its head's own slots.
    is_listed = (index >= num_implicit) & (index < num_old)
    tables = layers.page_tables([task.pages])
    own_rows = layers.cache.rows(tile.layers, tables, 0, kept.mean_count + task.num_added)[0]
    slots = torch.arange(own_rows.shape[-1], device=own_rows.device)
    is_unlisted = (slots < num_implicit) | (slots >= kept.mean_count)
    listed_positions, listed_rows = metadata.positions_and_rows()
    positions = torch.where(index < num_old, index, task.last_eviction + index - num_old)
    batch.positions[tile.entries] = positions.masked_scatter_(is_listed, listed_positions)
    batch.rows[tile.entries][is_listed] = listed_rows
    batch.rows[tile.entries][~is_listed] = own_rows[..., is_unlisted].flatten()

    memory = batch.policy_memory[tile.entries].zero_()
    if kept.num_remembered:
        memory_end = num_old + kept.num_with_memory - kept.mean_count
        is_remembered = (index >= kept.num_implicit) & (index < memory_end)
        memory[is_remembered] = metadata.memory.flatten().float()
