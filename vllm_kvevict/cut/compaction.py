"""Scores, selects and compacts, for many requests, layers and heads at once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_kvevict import policies
from vllm_kvevict.cache.paged import PagedCache
from vllm_kvevict.cut import selection
from vllm_kvevict.planning.timetable import Plan
from vllm_kvevict.policies import Entries, Policy

BLIND_POLICY = "keydiff"
"""Scores the early chunks of a prompt whose end cannot be used as a probe. It needs no query."""
BYTES_PER_ENTRY = 96
"""Scratch for an entry's positions, rows, scores and sort indices, with their copies."""
STATE_BYTES_PER_ENTRY = 16
"""What `Held` keeps for an entry: an int32 position, an int64 row and a float32 of memory."""

Pages = Sequence[Sequence[int]]
"""A request's page table in each KV cache group."""


@dataclass
class Held:
    """What a request kept at its last cut: `[layers, kv_heads, tokens]`, oldest first."""

    plan: Plan
    seed: int = 0
    cut: int = 0
    positions: Tensor | None = None
    rows: Tensor | None = None
    memory: Tensor | None = None
    """Also covers entries added since the cut, as far as the policy has accumulated."""
    fixed: Tensor | None = field(default=None, repr=False)
    """`[positions]`: whether each is in a protected span. The last is always false."""

    @property
    def num_kept(self) -> int:
        return self.plan.kept(self.cut)


@dataclass
class Job:
    """Work on one request after a forward pass: accumulate its new queries, cut it, or both."""

    held: Held
    end: int
    """Positions computed so far, a probe included."""
    pages: Pages
    query_rows: Sequence[int]
    """Where the newest queries were recorded, oldest first."""
    cut: int = 0
    targets: Pages | None = None
    """The pages that hold the survivors, if not the leading ones of `pages`."""

    @property
    def num_entries(self) -> int:
        return self.held.num_kept + self.end - self.held.cut

    @property
    def policy(self) -> Policy:
        plan = self.held.plan
        blind = 0 < self.cut < plan.prompt_tokens and plan.num_queries and not plan.probe
        return policies.get(BLIND_POLICY if blind else plan.policy)

    @property
    def uneven(self) -> bool:
        """Counts stay even while the prompt is read, so that stock attention reads it."""
        return self.policy.uneven and self.cut >= self.held.plan.prompt_tokens

    def shape(self) -> tuple[object, ...]:
        """Jobs of one shape run as one batch."""
        held, plan = self.held, self.held.plan
        sizes = [t.shape if t is not None else None for t in (held.positions, held.memory)]
        ending = (self.end - self.cut if self.cut else None, self.uneven, self.targets is None)
        counts = (self.num_entries, len(self.query_rows), len(self.pages[0]))
        return (self.policy.name, plan.kept(self.cut), plan.pool, *sizes, *ending, *counts)


@dataclass
class Compactor:
    cache: PagedCache
    layer_groups: Sequence[int]
    """For each layer, which of a job's page tables it uses."""
    read_queries: Callable[[slice, Tensor], Tensor]
    """From rows `[requests, queries]` to `Entries.queries` for some layers."""
    output_metric: Tensor
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def __post_init__(self) -> None:
        self._groups = self.upload(self.layer_groups)

    def upload(self, data: object) -> Tensor:
        """Integers to the device, without waiting for it."""
        device = self.cache.device
        host = torch.tensor(data, dtype=torch.int64, pin_memory=device.type == "cuda")
        return host.to(device, non_blocking=True)

    def tables(self, pages: Sequence[Pages]) -> Tensor:
        """`[requests, layers, pages]`"""
        return self.upload(pages).index_select(1, self._groups)

    def run(self, jobs: Sequence[Job]) -> None:
        """Do the jobs, updating the pool and each `job.held`."""
        alike = defaultdict(list)
        for job in jobs:
            alike[job.shape()].append(job)
        for group in alike.values():
            size = max(self.cache.tile_size // self._floats_to_score(group[0]), 1)
            size = 1 if group[0].uneven else size
            for first in range(0, len(group), size):
                _Batch(self, group[first : first + size]).run()

    def _floats_to_score(self, job: Job) -> int:
        """The size of one layer's keys, or of its queries if those are more."""
        queries = job.query_rows and len(job.query_rows) * self.output_metric.shape[2]
        return max(job.num_entries, queries or 0) * self.cache.kv_heads * self.cache.head_size


def _stack(tensors: Sequence[Tensor | None]) -> Tensor | None:
    if not (present := [tensor for tensor in tensors if tensor is not None]):
        return None
    return torch.stack(present) if len(present) > 1 else present[0][None]


def _unstack(batch: Tensor) -> list[Tensor]:
    """Copies, so that a finished request's state does not live on in another's batch."""
    return [each.clone() if len(batch) > 1 else each for each in batch]


class _Batch:
    """Jobs of one shape. Tensors are `[requests, layers, kv_heads, tokens]`."""

    def __init__(self, owner: Compactor, jobs: Sequence[Job]) -> None:
        self.owner, self.cache, self.jobs, self.job = owner, owner.cache, jobs, jobs[0]
        self.capacity = self.job.held.plan.kept(self.job.cut)
        self.scored = owner._floats_to_score(self.job)
        self.tables = owner.tables([job.pages for job in jobs])
        self.targets = None
        if self.job.targets is not None:
            self.targets = owner.tables([job.targets or () for job in jobs])
        self.query_rows = owner.upload([job.query_rows for job in jobs])
        self.seeds, self.last_cuts, self.cuts, self.recent = owner.upload(
            [
                (job.held.seed, job.held.cut, job.cut, max(plan.window, plan.protection.suffix))
                for job in jobs
                for plan in [job.held.plan]
            ]
        ).unbind(1)
        self.positions = _stack([job.held.positions for job in jobs])
        self.rows = _stack([job.held.rows for job in jobs])
        self.memory = _stack([job.held.memory for job in jobs])

    def run(self) -> None:
        job, every_layer = self.job, slice(0, len(self.owner.layer_groups))
        if job.held.plan.history_from is not None and job.query_rows:
            tiles = self._tiles(every_layer, self.scored)
            self.memory = torch.cat([job.policy.accumulate(self._entries(t)) for t in tiles], 1)
            for each, memory in zip(self.jobs, _unstack(self.memory), strict=True):
                each.held.memory = memory
        if not job.cut:
            return
        ranked = 4 * job.num_entries * self.cache.kv_heads  # in floats, with its int64 order
        kept: dict[str, Tensor] = {}
        for layers in [every_layer] if job.uneven else self._tiles(every_layer, ranked):
            for name, part in self._cut(layers).items():
                if layers == every_layer:
                    kept[name] = part
                    continue
                if name not in kept:
                    kept[name] = part.new_empty(len(part), every_layer.stop, *part.shape[2:])
                kept[name][:, layers] = part
        for name, batch in kept.items():
            for each, own in zip(self.jobs, _unstack(batch), strict=True):
                setattr(each.held, name, own)
        for each in self.jobs:
            each.held.cut = each.cut

    def _tiles(self, layers: slice, floats_per_layer: int) -> Iterator[slice]:
        step = max(self.cache.tile_size // (len(self.jobs) * floats_per_layer), 1)
        for first in range(layers.start, layers.stop, step):
            yield slice(first, min(first + step, layers.stop))

    def _held(self, layers: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        """Positions, rows and memory of what was kept at the last cut and all added since."""
        num_kept, num_entries = self.job.held.num_kept, self.job.num_entries
        rows = self.cache.rows(layers, self.tables, num_kept, num_entries)
        added = torch.arange(num_entries - num_kept, device=rows.device)
        positions = (self.last_cuts[:, None, None, None] + added).expand_as(rows)
        if self.positions is not None and self.rows is not None:
            positions = torch.cat([self.positions[:, layers], positions], -1)
            rows = torch.cat([self.rows[:, layers], rows], -1)
        if self.job.held.plan.history_from is None:
            return positions, rows, None
        memory = rows[..., :0].float() if self.memory is None else self.memory[:, layers]
        return positions, rows, F.pad(memory, (0, rows.shape[-1] - memory.shape[-1]))

    def _entries(self, layers: slice) -> Entries:
        positions, rows, memory = self._held(layers)
        held = self.job.held
        return Entries(
            positions=positions,
            queries=self.owner.read_queries(layers, self.query_rows),
            memory=memory,
            seeds=self.seeds,
            capacity=self.capacity,
            pool=held.plan.pool,
            max_position=max(job.end for job in self.jobs) - 1,
            padded=rows.shape[-1] != self.job.num_entries,
            output_metric=self.owner.output_metric[layers],
            sum_over_ranks=self.owner.sum_over_ranks,
            cache=self.cache,
            rows=rows,
        )

    def _forced(self, positions: Tensor) -> Tensor:
        for held in (job.held for job in self.jobs):
            if held.fixed is None:
                spans = held.plan.protection.spans
                length = spans[-1][1] + 1 if spans else 1
                fixed = torch.zeros(length, dtype=torch.bool, pin_memory=positions.is_cuda)
                for start, end in spans:
                    fixed[start:end] = True
                held.fixed = fixed.to(positions.device, non_blocking=True)
        masks = [job.held.fixed for job in self.jobs if job.held.fixed is not None]
        fixed = torch.nn.utils.rnn.pad_sequence(masks, batch_first=True)
        in_span = fixed.gather(1, positions.clamp(0, fixed.shape[1] - 1).flatten(1))
        recent = positions >= (self.cuts - self.recent)[:, None, None, None]
        return in_span.view_as(positions) | recent

    def _cut(self, layers: slice) -> dict[str, Tensor]:
        """Keep the best entries of these layers, and return what `Held` notes of them."""
        job, capacity = self.job, self.capacity
        tiles = map(self._entries, self._tiles(layers, self.scored))
        scores = torch.cat([job.policy.score(tile).expand_as(tile.rows) for tile in tiles], 1)
        positions, rows, memory = self._held(layers)
        absent = (positions < 0) | (positions >= self.cuts[:, None, None, None])  # padding, probe
        ranked, order = selection.rank(scores, self._forced(positions), absent)

        tables = self.tables if self.targets is None else self.targets
        if job.uneven:
            counts = job.policy.counts(ranked, capacity)
            selection.check_counts(counts, ranked, capacity)
            keep = selection.top(order, counts)
            real, keep = keep >= 0, keep.clamp(min=0)
            # Heads follow each other through the very slots that an even request would fill.
            homes = self.cache.rows(layers, tables, 0, capacity).flatten()
            new_rows = homes[:1].expand_as(keep).masked_scatter(real, homes)
            self.cache.move(rows.gather(-1, keep)[real], homes)
            kept_positions = positions.gather(-1, keep).masked_fill_(~real, -1)
        else:
            keep = order[..., :capacity].sort(-1).values
            kept_positions, new_rows = positions.gather(-1, keep), rows.gather(-1, keep)
            if self.targets is None and job.held.num_kept in (0, capacity):
                self._fill_holes(rows, keep, order[..., capacity:], new_rows)
            else:
                source, new_rows = new_rows, self.cache.rows(layers, tables, 0, capacity)
                self.cache.move(source, new_rows)
        kept = {"positions": kept_positions.int(), "rows": new_rows}
        return kept if memory is None else kept | {"memory": memory.gather(-1, keep)}

    def _fill_holes(self, rows: Tensor, keep: Tensor, drop: Tensor, kept_rows: Tensor) -> None:
        """Move only the survivors beyond the capacity, into slots that evicted entries left.

        Attention does not care about the order of slots. The oldest `capacity` entries must be
        the ones in the leading slots. Updates `kept_rows`.
        """
        most = min(keep.shape[-1], drop.shape[-1])
        holes = rows.gather(-1, drop.sort(-1).values[..., :most]).flip(-1)
        source = kept_rows[..., -most:]
        target = torch.where(keep[..., -most:] >= self.capacity, holes, source)
        self.cache.move(source, target, disjoint=True)
        source.copy_(target)
