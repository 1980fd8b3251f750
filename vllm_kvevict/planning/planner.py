"""Turns settings and a prompt into a plan, or says why the server cannot run them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from vllm_kvevict import policies
from vllm_kvevict.errors import SettingError, bad_value
from vllm_kvevict.planning.presets import AUTO
from vllm_kvevict.planning.protecting import at_fault, exact, protect
from vllm_kvevict.planning.protection import Lines, Span
from vllm_kvevict.planning.settings import DEFAULT_POLICY, ServerSettings, Settings
from vllm_kvevict.planning.timetable import Plan
from vllm_kvevict.policies import History, Policy

MIN_RETAINED = 64
MIN_CHUNK = 16
DEFAULT_CHUNK = 256
DEFAULT_INTERVAL = 16
TYPICAL_CAPACITY, TYPICAL_WINDOW = 1024, 32
PROBE_TOKENS = 32
PROBE_WINDOW = 16
"""The default window with a probe, whose first tokens are seldom part of the question."""


@dataclass(frozen=True)
class Limits:
    """What the engine can do for a request that has it to itself."""

    pool_tokens: int
    block_size: int
    max_window: int
    uneven: bool
    pipeline_parallel: bool = False
    latent: bool = False
    """Whether the model has MLA."""
    interval: int = DEFAULT_INTERVAL
    """The least that `kv_interval` defaults to."""


@dataclass(frozen=True)
class Prompt:
    num_tokens: int
    max_output_tokens: int
    open_ended: bool = False
    """The request set no output limit of its own, so it may be stopped where the pool ends."""
    can_probe: bool = True
    locate: Callable[[Settings], Iterable[Span]] = lambda settings: ()
    """Finds the tokens that `protect_text` and `protect_roles` name."""
    locate_more: Callable[[Settings], Iterable[Span]] = lambda settings: ()
    """Further tokens that they cover, which stay as far as the capacity allows."""
    locate_lines: Callable[[Settings], Lines] = lambda settings: Lines()
    """Finds what `protect_after` names."""

    @property
    def max_tokens(self) -> int:
        """The most tokens ever computed: the last one sampled is not fed back."""
        return self.num_tokens + self.max_output_tokens - 1


def plan_request(
    asked: Settings, server: ServerSettings, limits: Limits, prompt: Prompt
) -> Plan | None:
    """The plan for one prompt, or `None` if it keeps its whole cache."""
    settings = asked.over(server.defaults_for(asked.preset))
    capacity = _capacity(asked, settings, server.max_capacity, prompt)
    if capacity is None:
        _require_room(prompt.max_tokens, prompt, limits, None, asked)
        return None

    policy = runnable(settings.policy or DEFAULT_POLICY, limits)
    nominal = capacity
    capacity, protection = protect(asked, settings, nominal, server.max_capacity, prompt)
    window = (
        _default_window(policy, nominal, limits) if settings.window is None else settings.window
    )
    window = min(window, capacity - protection.num_fixed)
    if (num_queries := policy.num_queries(window)) > limits.max_window:
        problem = f"this server remembers {limits.max_window} queries; see --kv-max-window"
        raise bad_value("kv_window", window, problem)
    if server.max_capacity and (asked.interval or 0) > (most := max(server.max_capacity, 16)):
        raise bad_value("kv_interval", asked.interval, f"at most {most}; see --kv-max-capacity")
    interval = max(_interval(settings, nominal, limits.interval), server.min_interval or 1)
    free_to_grow = settings.preset == AUTO and not settings.interval and not server.max_capacity
    if free_to_grow and interval < limits.block_size:
        interval += -(capacity + interval) % limits.block_size  # the last block is held anyway

    plan = Plan(
        policy=policy.name,
        capacity=capacity,
        prompt_tokens=prompt.num_tokens,
        interval=interval,
        protection=protection,
        window=policy.recent(window),
        pool=settings.pool or policy.pool,
        num_queries=num_queries,
        history_from={History.ALL: 0, History.OUTPUT: prompt.num_tokens}.get(policy.history),
        carries=policy.carries,
        looks=settings.look is not False,
        pressure=settings.when == "pressure" and not server.max_capacity,
        preset=settings.preset,
        raised=capacity > nominal,
        explain=bool(settings.explain),
    )
    too_long = prompt.num_tokens > limits.pool_tokens
    if settings.prefill == "chunked" or (too_long and settings.prefill != "full"):
        probe = max(PROBE_TOKENS, num_queries) if num_queries and prompt.can_probe else 0
        fitting = min(max(DEFAULT_CHUNK, capacity), limits.pool_tokens - capacity - probe)
        chunk = max(settings.chunk or max(fitting, MIN_CHUNK), server.min_chunk or 1)
        plan = replace(plan, chunk=chunk, probe=probe)
        if probe and plan.num_early_cuts and settings.window is None and plan.window > PROBE_WINDOW:
            plan = replace(plan, window=PROBE_WINDOW, num_queries=policy.num_queries(PROBE_WINDOW))
    delay = policy.delay if settings.delay is None else settings.delay
    plan = _delayed(plan, delay, asked, server.max_capacity, limits, prompt)
    _require_room(plan.peak(prompt.max_tokens), prompt, limits, plan, asked)

    first = plan.leg()
    blocks = sum(math.ceil(n / limits.block_size) for n in (first.due, first.keeps))
    room_to_copy = blocks * limits.block_size <= limits.pool_tokens
    if plan.pressure and plan.chunk and not too_long:
        whole = plan_request(replace(asked, prefill="full"), server, limits, prompt)
        plan = replace(plan, whole=whole)
    return replace(plan, keep_cached=room_to_copy and prompt.num_tokens > capacity)


def _default_window(policy: Policy, capacity: int, limits: Limits) -> int:
    window = policy.default_window(capacity)
    return min(window, limits.max_window) if policy.carries else window


def _delayed(
    plan: Plan, delay: int, asked: Settings, limit: int | None, limits: Limits, prompt: Prompt
) -> Plan:
    """A delay that the request did not name shrinks to what the server allows and can hold."""
    if limit and (asked.delay or 0) > limit:
        raise bad_value("kv_delay", asked.delay, f"at most {limit}; see --kv-max-capacity")
    delayed, room = replace(plan, delay=min(delay, limit or delay)), limits.pool_tokens
    if not plan.peak(prompt.max_tokens) <= room < (peak := delayed.peak(prompt.max_tokens)):
        return delayed
    fitting = room - plan.prompt_tokens + plan.num_early_cuts * plan.stride
    if asked.delay:
        problem = f"the request could hold {peak} tokens at once, but the KV pool holds {room}"
        raise bad_value("kv_delay", asked.delay, f"{problem}. At most {fitting} fits")
    return replace(plan, delay=fitting)


def evicts(asked: Settings, server: ServerSettings) -> bool:
    """Whether a request has a capacity, whatever its prompt."""
    settings = asked.over(server.defaults_for(asked.preset))
    sized = settings.capacity or settings.retention or server.max_capacity
    return bool(sized) and settings.policy != policies.NONE


def _interval(settings: Settings, capacity: int, least: int = DEFAULT_INTERVAL) -> int:
    return settings.interval or max(least, capacity // 8)


def tokens_per_ring(defaults: Settings, max_window: int) -> float:
    """`Demand.tokens_per_ring`, for a server's default request.

    That counts as having no more than the typical capacity, since clients may name their own.
    """
    capacity = min(defaults.capacity or TYPICAL_CAPACITY, TYPICAL_CAPACITY)
    interval = _interval(defaults, capacity)
    policy = policies.registry().get(defaults.policy or "") or policies.get(DEFAULT_POLICY)
    window = max(defaults.window or 0, min(TYPICAL_WINDOW, max_window))
    share = min(window / interval, 1) if policy.history is History.NONE else 1
    return (capacity + interval) / share


def _capacity(asked: Settings, settings: Settings, limit: int | None, prompt: Prompt) -> int | None:
    over_limit = f"this server keeps at most {limit} entries a request (--kv-max-capacity)"
    if settings.policy == policies.NONE:
        if limit:
            raise bad_value("kv_policy", policies.NONE, over_limit)
        return None
    capacity = settings.capacity or limit
    if settings.retention:
        retained = math.ceil(exact(settings.retention) * prompt.num_tokens)
        if limit and asked.retention and retained > limit:
            raise bad_value("kv_retention", asked.retention, f"keeps {retained}, but {over_limit}")
        capacity = max(retained, settings.min_capacity or MIN_RETAINED)
    for name in ("policy", "explain") if capacity is None else ():
        if value := getattr(asked, name):
            problem = "needs kv_capacity or kv_retention, as this server has no default capacity"
            raise bad_value(f"kv_{name}", value, problem)
    if limit and (asked.capacity or 0) > limit:
        raise bad_value("kv_capacity", capacity, over_limit)
    return capacity and min(capacity, limit or capacity)


def runnable(name: str, limits: Limits) -> Policy:
    """The named policy, or an error that says why this engine cannot run it."""
    policy = policies.get(name)
    if policy.uneven and not limits.uneven:
        other = f". {name}-even does not" if f"{name}-even" in policies.registry() else ""
        raise bad_value("kv_policy", name, f"needs a server started with --kv-uneven{other}")
    if policy.across_layers and not policy.by_stage and limits.pipeline_parallel:
        problem = "moves entries between layers, so it needs --pipeline-parallel-size 1"
        raise bad_value("kv_policy", name, problem)
    if policy.per_head_metric and limits.latent:
        raise bad_value("kv_policy", name, "needs each head's own values, which MLA does not store")
    return policy


def _require_room(
    peak: int, prompt: Prompt, limits: Limits, plan: Plan | None, asked: Settings
) -> None:
    """Refuse a request that would wait for ever because even the empty pool cannot hold it."""
    room = limits.pool_tokens
    if peak <= room or (prompt.open_ended and prompt.num_tokens <= room and _uncut(plan, room)):
        return
    problem = f"the request could hold {peak} tokens at once, but the KV pool holds {room}"
    if plan is None:
        remedy = "Set kv_capacity, or shorten the prompt or max_tokens"
        raise SettingError("kv_capacity", f"without eviction {problem}. {remedy}")
    if prompt.num_tokens > room and not plan.chunk:
        raise bad_value("kv_prefill", "full", f"{problem}. Use 'chunked' or 'auto'")
    sizes = f"kv_interval={plan.interval}" + (f" or kv_chunk={plan.chunk}" if plan.chunk else "")
    growth = {"interval": plan.interval, "chunk": plan.chunk if plan.num_early_cuts else 0}
    raise SettingError(
        at_fault(asked, growth, plan.capacity // 2),
        f"kv_capacity={plan.capacity}: {problem}. Lower it, or {sizes}",
    )


def _uncut(plan: Plan | None, num_tokens: int) -> bool:
    return plan is None or plan.first_cut > num_tokens


def output_limit(plan: Plan | None, limits: Limits, prompt: Prompt) -> int:
    """The output limit of an accepted request: its own, or what is left of the pool."""
    peak = plan.peak(prompt.max_tokens) if plan else prompt.max_tokens
    if peak <= limits.pool_tokens:
        return prompt.max_output_tokens
    return limits.pool_tokens - prompt.num_tokens + 1
