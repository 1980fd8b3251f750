"""When a request's cache is cut.

Everything here is a pure function of the plan and a position. That is why the scheduler can free
blocks without waiting for the worker, and why a preempted request replays the same cuts.
"""

from dataclasses import dataclass

from vllm_kvevict.planning.protection import Protection


@dataclass(frozen=True)
class Usage:
    """The `kv_eviction` block of a response."""

    policy: str
    capacity: int
    protected_tokens: int
    kept_tokens: int
    evicted_tokens: int
    peak_tokens: int

    def __add__(self, other: "Usage") -> "Usage":
        """Sum the counts. Capacities differ only under `kv_retention`; the largest is shown."""
        return Usage(
            self.policy,
            max(self.capacity, other.capacity),
            self.protected_tokens + other.protected_tokens,
            self.kept_tokens + other.kept_tokens,
            self.evicted_tokens + other.evicted_tokens,
            self.peak_tokens + other.peak_tokens,
        )


@dataclass(frozen=True)
class Plan:
    """One request's eviction, with every default filled in.

    A cut at `n` follows the step that computes position `n - 1`. From the prompt's end on, it
    leaves `capacity` entries.
    """

    policy: str
    capacity: int
    prompt_tokens: int
    interval: int
    protection: Protection
    window: int = 0
    """The policy's own recent window, after shrinking to what protection leaves."""
    pool: int = 1
    num_queries: int = 0
    """How many of the newest queries a cut reads."""
    history_from: int | None = None
    """The first position whose query is accumulated, for a policy that accumulates."""
    chunk: int = 0
    """How far past the capacity the cache grows while the prompt is read; 0 for no limit."""
    probe: int = 0
    """How many of the prompt's last tokens are read before an early cut, to score it."""
    keep_cached: bool = False
    """Whether the first cut copies, and so leaves the whole prompt in the prefix cache."""

    @property
    def stride(self) -> int:
        """What an early cut drops. Only half a chunk, as the question has yet to be read."""
        return max(self.chunk // 2, 1)

    @property
    def num_early_cuts(self) -> int:
        """Cuts before the prompt's end. Each leaves more than a probe's worth of prompt unread."""
        return self._strides(self.prompt_tokens - self.probe - 1) if self.chunk else 0

    def _strides(self, num_tokens: int) -> int:
        return max((num_tokens - self.capacity - self.chunk) // self.stride + 1, 0)

    @property
    def first_cut(self) -> int:
        return self.next_cut(0)

    def next_cut(self, num_tokens: int) -> int:
        """The first cut after `num_tokens`."""
        if self.capacity < self.prompt_tokens > num_tokens:
            if (done := self._strides(num_tokens)) < self.num_early_cuts:
                return self.capacity + self.chunk + done * self.stride
            return self.prompt_tokens
        base = max(self.prompt_tokens, self.capacity)
        return base + (max(num_tokens - base, 0) // self.interval + 1) * self.interval

    def probe_at(self, cut: int) -> int:
        """The length of the probe that precedes this cut."""
        return self.probe if cut < self.prompt_tokens else 0

    def first_query(self, cut: int) -> int | None:
        """The first position whose query is read at or before this cut, if any is."""
        if self.history_from is not None:
            return self.history_from
        return cut + self.probe_at(cut) - self.num_queries if self.num_queries else None

    def evicted(self, num_tokens: int) -> int:
        """Entries gone once `num_tokens` are computed and any cut there has run."""
        if num_tokens < self.prompt_tokens:
            return min(self._strides(num_tokens), self.num_early_cuts) * self.stride
        base = max(self.prompt_tokens, self.capacity)
        return base - self.capacity + max(num_tokens - base, 0) // self.interval * self.interval

    def kept(self, num_tokens: int) -> int:
        return num_tokens - self.evicted(num_tokens)

    def peak(self, num_tokens: int) -> int:
        """The most entries held on the way to `num_tokens`, which is at least the prompt."""
        prompt = self.prompt_tokens
        reading = self.capacity + self.chunk + self.probe if self.num_early_cuts else prompt
        writing = min(num_tokens - max(prompt - self.capacity, 0), self.capacity + self.interval)
        return max(reading, writing)

    def usage(self, num_output_tokens: int) -> Usage:
        # The last sampled token is never fed back, so it has no entry.
        num_tokens = self.prompt_tokens + max(num_output_tokens - 1, 0)
        evicted = self.evicted(num_tokens)
        return Usage(
            policy=self.policy,
            capacity=self.capacity,
            protected_tokens=self.protection.count(num_tokens),
            kept_tokens=num_tokens - evicted,
            evicted_tokens=evicted,
            peak_tokens=self.peak(num_tokens),
        )
