"""The closed forms of a plan, against a cache that is filled one token at a time."""

from hypothesis import given
from hypothesis import strategies as st

from vllm_kvevict.planning.protection import Protection, merge
from vllm_kvevict.planning.timetable import Plan

spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=5)


@given(
    capacity=st.integers(1, 40),
    prompt=st.integers(1, 150),
    interval=st.integers(1, 20),
    chunk=st.just(0) | st.integers(2, 30),
    probe=st.integers(0, 12),
)
def test_a_plan_agrees_with_a_simulation(capacity, prompt, interval, chunk, probe):
    plan = Plan("snapkv", capacity, prompt, interval, Protection(), chunk=chunk, probe=probe)
    held = peak = 0
    for count in range(1, prompt + 80):
        held += 1
        if count < prompt:
            cut = bool(chunk) and held == capacity + chunk and count + probe < prompt
        else:
            cut = held > capacity if count == prompt else held == capacity + interval
        peak = max(peak, held + (probe if cut and count < prompt else 0))
        if cut:
            held = held - chunk // 2 if count < prompt else capacity
        assert (plan.next_cut(count - 1) == count) == cut
        assert plan.evicted(count) == count - held
        if count >= prompt:
            usage = plan.usage(count - prompt + 1)
            assert (usage.kept_tokens, usage.peak_tokens) == (held, peak)


@given(spans, st.integers(0, 20), st.integers(0, 90))
def test_protected_positions_are_counted_once(spans, suffix, count):
    fixed = {position for start, end in spans for position in range(start, end)}
    protection = Protection(merge(spans), suffix)
    assert protection.num_fixed == len(fixed)
    assert protection.prefix == min(set(range(62)) - fixed)
    assert protection.count(count) == sum(p in fixed or p >= count - suffix for p in range(count))
