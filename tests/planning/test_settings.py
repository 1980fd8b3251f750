"""Fields as people send them, defaults, and every refusal that needs no engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kvevict import policies
from vllm_kvevict.errors import SettingError
from vllm_kvevict.planning.inputs import Limits, Prompt
from vllm_kvevict.planning.plan import Handover, SlotSizes
from vllm_kvevict.planning.planner import plan_request
from vllm_kvevict.planning.protection.spans import Located, Protection
from vllm_kvevict.planning.settings import REQUEST_FIELDS, read_request, read_server


def plan(fields, server=(), length=1000, **limits):
    limits = {"pool_tokens": 8192, "sizes": SlotSizes(), "max_window": 32, "uneven": True} | limits
    return plan_request(
        read_request(fields), read_server(dict(server)), Limits(**limits), Prompt(length, 100)
    )


def test_the_documented_defaults():
    found = plan({"kv_capacity": 256})
    assert (found.policy, found.interval, found.chunk) == ("recall", 32, 0)
    for uneven, policy in ((True, "readahead"), (False, "readahead-even")):
        lossy = plan({"kv_capacity": 256}, uneven=uneven, why_no_recall="here")
        assert (lossy.policy, lossy.num_recent) == (policy, 16)
    assert found.protection == Protection(((0, 25),), 25)
    assert plan({"kv_capacity": 20}).protection == Protection(((0, 4),), 4)
    assert plan({"kv_capacity": 20, "kv_policy": "snapkv"}).num_recent == 16
    assert plan({"kv_capacity": 20, "kv_protect": 0}).protection == Protection()
    assert plan({"kv_capacity": 100, "kv_protect": 0.29}).protection.suffix == 29
    assert [plan({"kv_retention": r}).capacity for r in (0.01, 0.07, 0.1001, 1)] == [
        64,
        70,
        101,
        1000,
    ]
    assert plan({}) is plan({"kv_policy": "none", "kv_capacity": 64}) is None
    assert plan({"kv_transfer_params": {"a": 1}, "other": 2}) is None


@pytest.mark.parametrize(
    ("name", "sent", "clean"),
    [
        ("kv_capacity", "256", 256),
        ("kv_capacity", 256.0, 256),
        ("kv_capacity", " 256 ", 256),
        ("kv_capacity", "1k", 1024),
        ("kv_interval", "0.5K ", 512),
        ("kv_policy", "SnapKV", "snapkv"),
        ("kv_policy", "Ada-KV", "adakv"),
        ("kv_policy", "StreamingLLM", "streaming"),
        ("kv_policy", "ReST_KV", "restkv"),
        ("kv_protect", "13%", 0.13),
        ("kv_protect", "0.13", 0.13),
        ("kv_explain", 1, True),
        ("kv_explain", 0, False),
        ("kv_prefill", "Chunked", "chunked"),
        ("kv_protect_spans", ["3", 9.0], [3, 9]),
        ("kv_protect_roles", "System, tool", ["system", "tool"]),
        ("kv_protect_text", "a, b", ["a, b"]),
    ],
)
def test_spellings_mean_the_same_as_the_clean_ones(name, sent, clean):
    assert read_request({name: sent}) == read_request({name: clean}) != read_request({})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_capacity": 0}, "kv_capacity=0: must be a whole number from 1"),
        ({"kv_capacity": 2.5}, "kv_capacity=2.5"),
        ({"kv_capacity": True}, "kv_capacity=True"),
        ({"kv_capacity": "nan"}, "kv_capacity='nan'"),
        ({"kv_capacity": 10**400}, "kv_capacity=1000"),
        ({"kv_retention": 0}, "above 0 and at most 1"),
        ({"kv_retention": 0.5, "kv_capacity": 64}, "kv_capacity=64, not both"),
        ({"kv_capacity": 64, "kv_units": "--"}, "is for shotkv"),
        ({"kv_capacity": 64, "kv_policy": "shotkv", "kv_units": "--"}, "does not occur"),
        ({"kv_capacity": 64, "kv_policy": "duo"}, "--kv-head-scores"),
        ({"kv_look": False}, "kv_look=False: unknown name"),
        ({"kv_policy": "best"}, "kv_policy='best': must be one of none, snapkv"),
        ({"kv_policy": "h2o"}, "needs kv_capacity or kv_retention"),
        ({"kv_capasity": 64}, "Did you mean kv_capacity"),
        ({"KV_CAPACITY": 64}, "Did you mean kv_capacity"),
        ({"kv_capacity": 7}, "covers 8 tokens, more than kv_capacity=7"),
        ({"kv_capacity": 64, "kv_protect_tail": 60}, "kv_protect_tail.*covers 72 tokens"),
        ({"kv_capacity": 64, "kv_protect_spans": [1, 2, 3]}, r"\[start, end"),
        ({"kv_capacity": 64, "kv_protect_spans": [5, 2]}, "start <= end"),
        ({"kv_capacity": 64, "kv_protect_spans": [999, 1001]}, "only 1000 tokens"),
        ({"kv_protect_spans": [0] * 2050}, "at most 1024 spans"),
        ({"kv_protect_text": ["a"] * 257}, "at most 256 strings"),
        ({"kv_protect_text": "a" * 65537}, "65536 characters"),
        ({"kv_protect_text": ""}, "non-empty"),
        ({"kv_protect_roles": "user," * 65}, "at most 64 roles"),
        ({"kv_protect_roles": "," * 10**6}, "at most 32768 characters"),
        ({"kv_protect_roles": "sytem"}, "must be one of system"),
        ({"kv_capacity": 256, "kv_policy": "snapkv", "kv_window": 33}, "--kv-max-window"),
        ({"kv_capacity": 256, "kv_fetch": 65}, "kv_fetch=65: must be a whole number from 1 to 64"),
    ],
)
def test_a_bad_field_is_named_with_what_is_allowed(fields, message):
    with pytest.raises(SettingError, match=message) as caught:
        plan(fields)
    assert len(str(caught.value)) < 500


scalars = st.none() | st.booleans() | st.integers() | st.integers(0, 300) | st.floats() | st.text()


@given(
    st.dictionaries(st.sampled_from(list(REQUEST_FIELDS)), scalars | st.lists(scalars), max_size=3)
)
def test_any_fields_give_a_plan_that_fits_or_a_setting_error(fields):
    try:
        found = plan(fields, {"capacity": 128}, pool_tokens=900)
    except SettingError as error:
        assert error.field in REQUEST_FIELDS
    else:
        assert found.peak(1099) <= 900
        assert (
            found.protection.num_fixed + max(found.protection.suffix, found.num_recent)
            <= found.capacity
        )


def test_a_request_overrides_the_server():
    server = {"policy": "lru", "retention": "50%", "protect_prefix": 9}
    assert (plan({}, server).policy, plan({}, server).capacity) == ("lru", 500)
    assert plan({"kv_capacity": 64}, server).protection == Protection(((0, 9),), 6)
    assert plan({"kv_protect": 0}, server).protection == Protection()
    assert plan({"kv_policy": "none"}, server) is None
    assert plan({"kv_capacity": 64}, {"policy": "none"}).policy == "recall"


def test_max_capacity_bounds_every_request():
    server = {"max_capacity": 128}
    assert plan({}, server).capacity == plan({}, server | {"retention": 0.5}).capacity == 128
    assert plan({}, server | {"capacity": 64}).capacity == 64
    for fields in (
        {"kv_capacity": 129},
        {"kv_policy": "none"},
        {"kv_retention": 0.5},
        {"kv_interval": 999},
    ):
        with pytest.raises(SettingError, match="--kv-max-capacity"):
            plan(fields, server)


def test_uneven_policies_name_the_flag_they_need():
    with pytest.raises(SettingError, match="--kv-uneven"):
        plan({"kv_policy": "adakv", "kv_capacity": 64}, uneven=False)
    with pytest.raises(SettingError, match="--pipeline-parallel-size"):
        plan({"kv_policy": "pyramidkv", "kv_capacity": 64}, pipeline_parallel=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (True, "must be an object"),
        ({"kv_capacity": 64}, "Did you mean capacity"),
        ({"protect_text": "x"}, "unknown name"),
        ({"capacity": 256, "max_capacity": 128}, "must not exceed max_capacity"),
        ({"uneven": "maybe"}, "true, false"),
    ],
)
def test_bad_server_settings_are_refused(config, message):
    with pytest.raises(SettingError, match=message):
        read_server(config)


@pytest.mark.parametrize(
    ("fields", "server", "field"),
    [
        (
            {"kv_capacity": 64, "kv_protect_prefix": 60, "kv_protect_tail": 2},
            {},
            "kv_protect_prefix",
        ),
        ({"kv_capacity": 64, "kv_protect_tail": 2}, {"protect_prefix": 60}, "kv_capacity"),
        ({"kv_retention": 0.01}, {"protect_tail": 60}, "kv_retention"),
        ({"kv_protect_tail": 2}, {"capacity": 64, "protect_prefix": 57}, "kv_protect_tail"),
        ({"kv_capacity": 7}, {}, "kv_capacity"),
        ({"kv_retention": 0.89}, {}, "kv_retention"),
        ({"kv_capacity": 64, "kv_chunk": 850}, {}, "kv_chunk"),
        ({"kv_capacity": 850, "kv_interval": 500}, {}, "kv_interval"),
    ],
)
def test_the_field_at_fault_is_one_that_the_request_named(fields, server, field):
    with pytest.raises(SettingError) as caught:
        plan(fields, server, pool_tokens=900)
    assert caught.value.field == field


def test_the_operators_floors_raise_smaller_values_and_no_others():
    floors = {"min_interval": 24, "min_chunk": 100}
    chunked = {"kv_prefill": "chunked"}
    low = plan({"kv_capacity": 64, "kv_interval": 1, "kv_chunk": 16} | chunked, floors)
    high = plan({"kv_capacity": 64, "kv_interval": 25, "kv_chunk": 101} | chunked, floors)
    assert [(each.interval, each.chunk) for each in (low, high)] == [(24, 100), (25, 101)]
    assert (
        plan({"kv_capacity": 64}, floors).interval,
        plan({"kv_capacity": 64}, floors).chunk,
    ) == (24, 0)


def test_protection_that_is_only_wanted_takes_what_room_is_left_and_refuses_nothing():
    prompt = Prompt(1000, 10, locate=lambda _: Located(((50, 60),), ((40, 900),)))
    found = plan_request(
        read_request({"kv_capacity": 64}),
        read_server({}),
        Limits(8192, SlotSizes(), 32, True),
        prompt,
    )
    assert found.protection == Protection(((0, 6), (40, 92)), 6)


def test_a_default_delay_shrinks_to_fit_and_a_named_one_is_refused():
    server = {"policy": "readahead", "capacity": 128, "delay": 50}
    small = {"pool_tokens": 1020 + 3 * 16}  # for its queries and its scores
    assert (plan({}, server).delay, plan({"kv_delay": 0}, server).first_eviction) == (50, 1000)
    assert plan({}, server, **small).first_eviction == 1020
    assert plan({}, server | {"max_capacity": 128, "delay": 500}).delay == 128
    with pytest.raises(SettingError, match=r"kv_delay=50.*At most 20 fits"):
        plan({"kv_delay": 50}, server, **small)
    with pytest.raises(SettingError, match=r"kv_delay=129.*--kv-max-capacity"):
        plan({"kv_delay": 129}, server | {"max_capacity": 128})


def test_the_floors_are_on_by_default():
    found = plan({"kv_capacity": 64, "kv_interval": 1, "kv_prefill": "chunked", "kv_chunk": 16})
    assert (found.interval, found.chunk) == (8, 128)


@pytest.mark.parametrize("policy", policies.registry())
def test_a_default_window_shrinks_to_what_the_server_remembers(policy):
    fields = {"kv_policy": policy, "kv_capacity": 256}
    assert plan(fields, max_window=16, has_head_scores=True).num_queries <= 16


@given(st.integers(1, 3000), st.integers(8, 2000))
def test_an_answer_capacity_keeps_the_whole_prompt_and_that_much_of_the_answer(length, answer):
    found = plan({"kv_answer_capacity": answer}, length=length)
    assert (found.protection.prefix, found.capacity) == (length, length + answer)
    assert found.first_eviction > length + answer and not found.chunk


def test_a_handover_is_asked_for_by_name_and_never_under_recall():
    sized = {"kv_capacity": 64, "kv_handover": 128}
    assert plan(sized, length=1000).policy != "recall"
    assert plan(sized, length=1000).handover == Handover(1000 - 33, 128)
    assert plan(sized, length=128 + 33).handover is None
    assert plan(sized | {"kv_handover": 8192}, length=9000).handover.position == 9000 - 64
    for fields, problem in (
        (sized | {"kv_policy": "recall"}, "which recall never does"),
        (sized | {"kv_policy": "h2o"}, "every query"),
        (sized | {"kv_handover": 63}, "at least kv_capacity=64"),
        ({"kv_handover": 128}, "needs kv_capacity"),
    ):
        with pytest.raises(SettingError, match=f"kv_handover.*{problem}"):
            plan(fields, length=1000)


def test_defaults_for_a_faster_prefill_leave_auto_alone():
    defaults = {"preset": "auto", "handover": 256, "chunk_from": 512}
    assert plan({}, defaults, length=2000).num_prefill_evictions == 0
    lossy = plan({"kv_preset": "lossy"}, defaults, length=2000)
    assert lossy.handover and lossy.num_chunks and not lossy.pressure


@pytest.mark.parametrize(("policy", "size"), [("readahead", 2), ("h2o", 4), ("shotkv", 4)])
def test_only_readaheads_memory_is_as_narrow_as_the_keys(policy, size):
    assert plan({"kv_policy": policy, "kv_capacity": 64}, score_bytes=2).memory_bytes == size
