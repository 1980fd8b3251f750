"""Turns settings and a prompt into a plan, or says why the server cannot run them."""

import math
from dataclasses import replace

from vllm_kvevict import policies
from vllm_kvevict.errors import bad_value
from vllm_kvevict.planning import prefill, presets
from vllm_kvevict.planning.inputs import DEFAULT_INTERVAL, Limits, Prompt
from vllm_kvevict.planning.limits import (
    KEEPS_PROMPT,
    over_ceiling,
    require_room,
    require_room_for_full_cache,
    require_room_to_recall,
    room_for_entries,
    runnable,
    too_large,
)
from vllm_kvevict.planning.parsers import TURNS, as_fraction
from vllm_kvevict.planning.plan import Plan, Prefill
from vllm_kvevict.planning.protected_tokens import (
    resolve_protection,
    with_suffix_within,
    with_whole_prompt,
)
from vllm_kvevict.planning.settings import ServerSettings, Settings
from vllm_kvevict.policies import History, Policy
from vllm_kvevict.policies.pyramidkv import PyramidKV
from vllm_kvevict.policies.readahead import ReadAhead, ReadAheadEven
from vllm_kvevict.policies.recall import DEFAULT_FETCH, Recall

MIN_RETAINED = 64
DEFAULT_UNIT = 32
"""The tokens in a unit, where `kv_units` names none."""
MAX_UNITS = 10_000
MAX_BUFFER_SLOTS = 4096
"""The most that a query buffer takes, to read a prompt in larger steps."""


def plan_request(
    asked: Settings, server: ServerSettings, limits: Limits, prompt: Prompt
) -> Plan | None:
    """Return the plan for one prompt, or `None` if it keeps its full cache."""
    settings = server.resolve(asked)
    ceiling = server.max_capacity
    if not evicts(asked, server):
        _refuse_fields_that_need_a_size(asked, settings)
        require_room_for_full_cache(prompt, limits, ceiling)
        return None

    # `size` is what the policy chooses from: no prompt that stays whole, and nothing that
    # protection adds.
    size = _capacity(asked, settings, ceiling, prompt) if not settings.keeps_prompt else 0
    keeps_prompt = bool(settings.answer_capacity) and (not size or prompt.num_tokens <= size)
    answer = _answer_capacity(asked, settings, ceiling, prompt.num_tokens if keeps_prompt else size)
    if keeps_prompt:
        size = answer
        default_capacity = answer + prompt.num_tokens
        settings = with_whole_prompt(settings, answer, prompt.num_tokens)
        answer = 0
    else:
        default_capacity = size
        settings = with_suffix_within(settings, size, answer) if answer else settings
    own_ceiling = ceiling and ceiling - answer
    capacity, protection = resolve_protection(
        asked, settings, default_capacity, own_ceiling, prompt
    )
    if answer and capacity >= prompt.num_tokens:  # protection has raised it that far
        whole = replace(asked, answer_capacity=answer, when=settings.when)
        return plan_request(whole, server, limits, prompt)
    policy = runnable(_policy_name(settings, limits), limits)
    if answer and policy.name == PyramidKV.name:
        raise bad_value("kv_answer_capacity", answer, "beside a capacity, it cannot use pyramidkv")
    room = capacity - protection.num_fixed
    window = _window(policy, settings, size, min(room, answer or room), limits)
    plan = Plan(
        policy=policy.name,
        capacity=capacity + answer,
        answer_capacity=answer,
        prompt_tokens=prompt.num_tokens,
        interval=_fitted_interval(
            asked, settings, server, limits, answer or size, capacity + answer
        ),
        protection=protection,
        num_recent=policy.recent(window),
        pool=settings.pool or policy.pool,
        num_queries=policy.num_queries(window),
        history=policy.history,
        carries=policy.carries,
        chooses_once=policy.chooses_once,
        unit_starts=_unit_starts(policy, asked, settings, prompt),
        answer_only=keeps_prompt,
        pressure=settings.when == "pressure" and not answer,
        preset=settings.preset,
        raised=capacity > default_capacity,
        explain=bool(settings.explain),
        sizes=limits.sizes,
        num_implicit=_num_implicit(policy, protection.prefix, limits.block_size),
        memory_bytes=limits.score_bytes if type(policy) in (ReadAhead, ReadAheadEven) else 4,
        max_unaccumulated=0 if policy.history is History.NONE else limits.max_window,
        fetch=settings.fetch or DEFAULT_FETCH,
    )
    too_long = prompt.num_tokens > _room(plan, prompt, limits)
    for_speed = prefill.chunks_for_speed(plan, settings, asked, prompt)
    chunked = settings.prefill == "chunked" or (
        (too_long or for_speed) and settings.prefill != "full"
    )
    if chunked and not plan.answer_only:
        plan = prefill.chunked(plan, settings, server.min_chunk, limits, prompt)
        plan = replace(plan, pressure=plan.pressure and not for_speed)
    if settings.handover:
        plan = prefill.handed_over(plan, settings.handover, asked, prompt)
    plan = prefill.with_probe_window(plan, settings)
    delay = policy.delay if settings.delay is None else settings.delay
    plan = _delayed(plan, delay, asked, ceiling, limits, prompt)
    if plan.recalls:
        require_room_to_recall(plan, prompt, limits, asked)
    require_room(plan, prompt, limits, asked)
    plan = _with_prompt_buffer(plan, prompt, limits)

    if plan.pressure and plan.prefill is Prefill.CHUNKED and not too_long:
        unchunked = plan_request(replace(asked, prefill="full"), server, limits, prompt)
        plan = replace(plan, unchunked=unchunked)
    return replace(
        plan, keep_cached=prompt.num_tokens > capacity and _can_copy(plan, prompt, limits)
    )


def evicts(asked: Settings, server: ServerSettings) -> bool:
    """Say whether a request has a capacity, whatever its prompt."""
    settings = server.resolve(asked)
    return bool(settings.sized or server.max_capacity) and settings.policy != policies.NONE


def _policy_name(settings: Settings, limits: Limits) -> str:
    """Return the named policy, or else the safest that the engine and a handover allow."""
    recalls = not limits.why_no_recall and not settings.handover
    return settings.policy or presets.safest_policy(recalls, limits.uneven)


def _room(plan: Plan, prompt: Prompt, limits: Limits) -> int:
    return room_for_entries(plan, prompt.max_num_tokens, limits.pool_tokens)


def _num_implicit(policy: Policy, prefix: int, block_size: int) -> int:
    """Return the prefix's whole blocks, unless another package's policy may read their memory."""
    has_memory = policy.carries or policy.history is not History.NONE
    if has_memory and type(policy) not in policies.BUILT_IN:
        return 0
    return prefix // block_size * block_size


def _with_prompt_buffer(plan: Plan, prompt: Prompt, limits: Limits) -> Plan:
    """Let a policy that sees every prompt query have a larger buffer for it, if there is room."""
    if plan.history is not History.ALL or plan.num_queries:
        return plan
    num_free = _room(plan, prompt, limits) - plan.peak(prompt.max_num_tokens)
    num_slots = min(num_free // 2, MAX_BUFFER_SLOTS)
    size = min(num_slots // limits.sizes.slots_per_query, prompt.num_tokens)
    larger = replace(plan, max_unaccumulated_in_prompt=size)
    fits = larger.peak(prompt.max_num_tokens) <= _room(larger, prompt, limits)
    return larger if size > plan.buffer_size(0) and fits else plan


def _refuse_fields_that_need_a_size(asked: Settings, settings: Settings) -> None:
    if settings.policy == policies.NONE:
        return
    for name in ("policy", "explain", "handover", "chunk_from", "units"):
        value = getattr(asked, name)
        if value:
            problem = "needs kv_capacity or kv_retention, as this server has no default capacity"
            raise bad_value(f"kv_{name}", value, problem)


def _capacity(asked: Settings, settings: Settings, ceiling: int | None, prompt: Prompt) -> int:
    """Return the capacity that the settings give. A default shrinks to the ceiling."""
    capacity = settings.capacity or ceiling
    if settings.retention:
        retained = math.ceil(as_fraction(settings.retention) * prompt.num_tokens)
        if ceiling and asked.retention and retained > ceiling:
            problem = f"keeps {retained}, but {over_ceiling(ceiling)}"
            raise bad_value("kv_retention", asked.retention, problem)
        capacity = max(retained, settings.min_capacity or MIN_RETAINED)
    if ceiling and (asked.capacity or 0) > ceiling:
        raise bad_value("kv_capacity", capacity, over_ceiling(ceiling))
    assert capacity, "`evicts` found a size or a ceiling"
    return min(capacity, ceiling or capacity)


def _answer_capacity(asked: Settings, settings: Settings, ceiling: int | None, others: int) -> int:
    """Return what stays of the answer. A default shrinks to what the ceiling leaves the prompt."""
    wanted = settings.answer_capacity or 0
    if not wanted or ceiling is None or others + wanted <= ceiling:
        return wanted
    if ceiling - others >= MIN_RETAINED and not asked.answer_capacity:
        return ceiling - others
    problem = f"the prompt's {others} tokens stay too, but {over_ceiling(ceiling)}"
    raise bad_value("kv_answer_capacity", wanted, f"{problem}. {KEEPS_PROMPT}")


def _unit_starts(
    policy: Policy, asked: Settings, settings: Settings, prompt: Prompt
) -> tuple[int, ...]:
    """Return where the prompt's units begin. A default that does not match gives even runs."""
    if not policy.needs_units:
        if asked.units:
            raise bad_value("kv_units", asked.units, f"is for shotkv, not for {policy.name}")
        return ()
    starts = prompt.find_units(settings.units) if settings.units else ()
    if asked.units and not starts:
        is_chat = asked.units == TURNS
        problem = (
            "needs a chat with two user messages" if is_chat else "does not occur in the prompt"
        )
        raise bad_value("kv_units", asked.units, problem)
    if asked.units and len(starts) >= MAX_UNITS:
        raise bad_value("kv_units", asked.units, f"makes more than {MAX_UNITS} units")
    if 0 < len(starts) < MAX_UNITS:
        return starts
    step = max(DEFAULT_UNIT, -(-prompt.num_tokens // MAX_UNITS))
    return tuple(range(step, prompt.num_tokens, step))


def _window(policy: Policy, settings: Settings, size: int, room: int, limits: Limits) -> int:
    """Return the policy's window, within the `room` that protection leaves."""
    window = policy.default_window(size) if settings.window is None else settings.window
    window = min(window, room)
    if policy.num_queries(window) <= limits.max_window:
        return window
    if settings.window is None and policy.num_queries(limits.max_window) <= limits.max_window:
        return limits.max_window
    problem = f"this server remembers {limits.max_window} queries; see --kv-max-window"
    raise bad_value("kv_window", window, problem)


def _interval(settings: Settings, size: int, min_default: int) -> int:
    return settings.interval or max(min_default, size // 8)


def _fitted_interval(
    asked: Settings,
    settings: Settings,
    server: ServerSettings,
    limits: Limits,
    size: int,
    capacity: int,
) -> int:
    """Return the interval, within the operator's bounds."""
    if server.max_capacity and asked.interval:
        max_interval = max(server.max_capacity, DEFAULT_INTERVAL)
        if asked.interval > max_interval:
            problem = f"at most {max_interval}; see --kv-max-capacity"
            raise bad_value("kv_interval", asked.interval, problem)
    interval = max(_interval(settings, size, limits.default_interval), server.min_interval)
    recalls = _policy_name(settings, limits) == Recall.name
    fills_blocks = recalls or settings.preset in (presets.AUTO, presets.LOSSY)
    if (
        fills_blocks
        and not (settings.interval or server.max_capacity)
        and interval < limits.block_size
    ):
        interval += -(capacity + interval) % limits.block_size  # the last block is held anyway
    return interval


def _delayed(
    plan: Plan, delay: int, asked: Settings, ceiling: int | None, limits: Limits, prompt: Prompt
) -> Plan:
    """Return the plan with a delay. A default shrinks to what the ceiling and the pool allow."""
    if ceiling and (asked.delay or 0) > ceiling:
        raise bad_value("kv_delay", asked.delay, f"at most {ceiling}; see --kv-max-capacity")
    if 0 < plan.answer_capacity < (asked.delay or 0):
        raise bad_value(
            "kv_delay", asked.delay, f"at most kv_answer_capacity={plan.answer_capacity}"
        )
    delayed = replace(plan, delay=min(delay, ceiling or delay, plan.answer_capacity or delay))
    room = _room(delayed, prompt, limits)
    peak = delayed.peak(prompt.max_num_tokens)
    fits_only_without_delay = plan.peak(prompt.max_num_tokens) <= room < peak
    if not fits_only_without_delay:
        return delayed
    max_delay = room - plan.prompt_tokens + plan.num_evicted(plan.prompt_tokens - 1)
    if asked.delay:
        problem = too_large(peak, room, limits)
        raise bad_value("kv_delay", asked.delay, f"{problem}. At most {max_delay} fits")
    return replace(plan, delay=max_delay)


def _can_copy(plan: Plan, prompt: Prompt, limits: Limits) -> bool:
    """Say whether the pool can hold the first eviction's entries beside a copy of its survivors."""
    first = plan.next_eviction()
    num_blocks = sum(math.ceil(count / limits.block_size) for count in (first.end, first.num_kept))
    return num_blocks * limits.block_size <= _room(plan, prompt, limits)
