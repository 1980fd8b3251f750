"""Describes what the planner needs beside the settings: the prompt, and the engine's limits."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_kvevict.planning.parsers import MAX_TOKENS
from vllm_kvevict.planning.plan import SlotSizes
from vllm_kvevict.planning.protection.spans import Located
from vllm_kvevict.planning.settings import Settings

DEFAULT_INTERVAL = 16


@dataclass(frozen=True)
class Limits:
    """Says what the engine can do for a request that has it to itself."""

    pool_tokens: int
    sizes: SlotSizes
    max_window: int
    uneven: bool
    pipeline_parallel: bool = False
    use_mla: bool = False
    default_interval: int = DEFAULT_INTERVAL
    """The least that `kv_interval` defaults to."""
    host_tokens: int = MAX_TOKENS
    """The most entries that the host tier holds."""
    why_no_recall: str | None = None
    has_head_scores: bool = False
    score_bytes: int = 4
    """What a score that `readahead` carries takes. It is no more exact than the keys were."""

    @property
    def block_size(self) -> int:
        return self.sizes.block_size


@dataclass(frozen=True)
class Prompt:
    """Describes one prompt, and how long its answer may get."""

    num_tokens: int
    max_output_tokens: int
    open_ended: bool = False
    """The request set no output limit of its own, so it may be stopped where the pool ends."""
    can_probe: bool = True
    is_split: bool = False
    """Whether one server reads it, and another answers."""
    locate: Callable[[Settings], Located] = lambda settings: Located()
    """Finds the tokens that `protect_text`, `protect_roles` and `protect_after` name."""
    find_units: Callable[[str], tuple[int, ...]] = lambda separator: ()
    """Returns where `kv_units` splits it, or nothing if that does not match."""

    @property
    def max_num_tokens(self) -> int:
        """Return the most tokens ever computed. The last one sampled is not fed back."""
        return self.num_tokens + self.max_output_tokens - 1
