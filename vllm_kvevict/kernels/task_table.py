"""Describes one request's eviction to the kernels, and encodes many of those as one table."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_kvevict.cache.cached_layers import Pages
from vllm_kvevict.cache.kept import KeptEntries
from vllm_kvevict.kernels import columns as c


class Scorer(enum.IntEnum):
    """Says who computes a task's scores: the policy itself, in torch, or a compiled kernel."""

    POLICY = c.POLICY
    SNAPKV = c.SNAPKV
    READAHEAD = c.READAHEAD


@dataclass(frozen=True)
class Budget:
    """Says how many entries each head of a request keeps."""

    quotas: Sequence[int]
    """A head keeps this many of its best. There is one for all, or for each layer or head."""
    group_size: int = 1
    """So many successive heads then compete for the rest of their summed capacities."""


@dataclass
class KernelTask:
    """Holds what the kernels need to know of one request."""

    kept: KeptEntries
    """What it kept at `last_eviction`. It also holds every position from there to `end`."""
    survivors: KeptEntries
    """The metadata for the kernels to write in its place."""
    metadata_pages: Pages
    num_heads: int
    """The KV heads of all layers."""
    last_eviction: int
    end: int
    pages: Pages

    scorer: Scorer
    num_queries: int
    """Those of the positions before `end`."""
    buffer_pages: Pages
    buffer_size: int
    pool: int
    prefix: int
    prompt_tokens: int
    carried_at: int

    evicts: bool
    """A scoring pass does not. Only the policy's memory is then written."""
    position: int
    """Entries from here on are a probe's, and never survive."""
    num_recent: int
    """So many entries before `position` survive whatever they score."""
    bounds: Sequence[int]
    """The starts and ends of the protected spans, in order."""
    capacity: int
    budget: Budget
    target_pages: Pages
    """The survivors go into the first `capacity` slots of these."""
    host_pages: Sequence[int]
    first_line: int
    """Under `recall`, these say where the evicted entries go, and where their sketches begin."""

    @property
    def sketched(self) -> range:
        """Return the indices of the sketches that it adds."""
        return range(self.last_eviction - self.kept.mean_count, self.position - self.capacity)

    @property
    def num_added(self) -> int:
        return self.end - self.last_eviction

    @property
    def num_entries(self) -> int:
        """Count the entries of all its heads."""
        return (self.kept.mean_count + self.num_added) * self.num_heads

    @property
    def keeps_slots(self) -> bool:
        """Say whether the survivors get all the slots that `kept` fills. Uneven ones need that."""
        return self.kept.mean_count <= self.capacity and self.target_pages == self.pages


def encode(tasks: Sequence[KernelTask]) -> list[int]:
    """Return the table that `columns` describes."""
    rows: list[int] = []
    lists: list[int] = []

    def append(parts: Iterable[Sequence[int]]) -> int:
        start = len(tasks) * c.TASK_WIDTH + len(lists)
        for part in parts:
            lists.extend(part)
        return start

    first_entry = 0
    for task in tasks:
        row = [0] * c.TASK_WIDTH
        row[c.FIRST_ENTRY] = first_entry
        row[c.NUM_KEPT] = task.kept.mean_count
        row[c.LAST_EVICTION] = task.last_eviction
        row[c.END] = task.end
        row[c.EVICTS] = task.evicts
        row[c.POSITION] = task.position
        row[c.CAPACITY] = task.capacity
        row[c.NUM_RECENT] = task.num_recent
        row[c.GROUP_SIZE] = task.budget.group_size
        row[c.KEEPS_SLOTS] = task.keeps_slots
        row[c.SCORER] = task.scorer.value
        row[c.POOL] = task.pool
        row[c.PREFIX] = task.prefix
        row[c.PROMPT_TOKENS] = task.prompt_tokens
        row[c.CARRIED_AT] = task.carried_at
        row[c.NUM_QUERIES] = task.num_queries
        row[c.BUFFER_SIZE] = task.buffer_size

        row[c.NUM_IMPLICIT] = task.kept.num_implicit
        row[c.OLD_UNEVEN] = task.kept.uneven
        row[c.OLD_NUM_LISTED] = task.kept.num_listed
        row[c.OLD_NUM_REMEMBERED] = task.kept.num_remembered
        row[c.NEW_NUM_LISTED] = task.survivors.num_listed
        row[c.NEW_NUM_REMEMBERED] = task.survivors.num_remembered
        row[c.MEMORY_BYTES] = task.kept.memory_bytes

        row[c.PAGES] = append(task.pages)
        row[c.NUM_PAGES] = len(task.pages[0])
        in_place = task.target_pages == task.pages
        row[c.TARGET_PAGES] = row[c.PAGES] if in_place else append(task.target_pages)
        row[c.NUM_TARGET_PAGES] = len(task.target_pages[0])
        row[c.BUFFER_PAGES] = append(task.buffer_pages)
        row[c.NUM_BUFFER_PAGES] = len(task.buffer_pages[0])
        row[c.METADATA_PAGES] = append(task.metadata_pages)
        row[c.NUM_METADATA_PAGES] = len(task.metadata_pages[0])
        row[c.BOUNDS] = append([task.bounds])
        row[c.NUM_BOUNDS] = len(task.bounds)
        row[c.QUOTAS] = append([task.budget.quotas])
        row[c.NUM_QUOTAS] = len(task.budget.quotas)
        row[c.HOST_PAGES] = append([task.host_pages])
        row[c.NUM_HOST_PAGES] = len(task.host_pages)
        row[c.FIRST_LINE] = task.first_line
        rows += row
        first_entry += task.num_entries
    return rows + lists
