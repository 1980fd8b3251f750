"""One HTTP request, as shared between the server's middleware and the engine's front end."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm_kvevict.errors import SettingError
from vllm_kvevict.planning.timetable import Usage


@dataclass
class Tally:
    """The summed usage of several sequences."""

    usage: Usage | None = None
    unfinished: int = 0

    def finish(self, usage: Usage) -> None:
        self.usage = usage if self.usage is None else self.usage + usage
        self.unfinished -= 1


@dataclass
class Exchange:
    fields: dict[str, object] = field(default_factory=dict)
    """The eviction fields as the client sent them, before vLLM's schema converted any."""
    error: SettingError | None = None
    """Raised when generation starts, so that each route reports it in its own shape."""
    refused_field: str | None = None
    beam_search: bool = False
    full_cache: bool = False
    """The server's own request, to which its defaults and `max_capacity` do not apply."""
    tally: Tally = field(default_factory=Tally)


current: ContextVar[Exchange | None] = ContextVar("kvevict_exchange", default=None)
