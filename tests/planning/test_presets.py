"""Presets, their file, and the defaults that give way."""

import pytest

from tests.planning.test_settings import plan
from vllm_kvevict.errors import SettingError
from vllm_kvevict.planning import presets
from vllm_kvevict.planning.planner import Limits, Prompt, plan_request
from vllm_kvevict.planning.settings import read_request, read_server

TIGHT = {"presets": {"tight": {"capacity": 96, "when": "always"}}, "preset": "auto"}
CLEAN = '[tight]\ncapacity = 96\nwhen = "always"\n'


def read(tmp_path, raw):
    (tmp_path / "p.toml").write_bytes(raw if isinstance(raw, bytes) else raw.encode())
    return read_server({"presets": presets.load(str(tmp_path / "p.toml"))})


def test_fields_come_before_the_preset_and_that_before_the_defaults():
    server = TIGHT | {"interval": 20, "min_capacity": 200}
    assert (plan({}, server).capacity, plan({}, server).pressure) == (200, True)
    tight = plan({"kv_preset": "Tight"}, server)
    assert (tight.capacity, tight.pressure, tight.interval) == (96, False, 20)
    assert plan({"kv_preset": "tight", "kv_retention": 0.5}, server).capacity == 500
    assert plan({"kv_policy": "none"}, server) is None
    with pytest.raises(SettingError, match="Known: auto, tight"):
        plan({"kv_preset": "loose"}, server)


def test_auto_takes_the_best_policy_that_the_server_can_run():
    found = [plan({"kv_preset": "auto"}, {"uneven": on}, uneven=on).policy for on in (True, False)]
    assert found == ["readahead", "readahead-even"]


@pytest.mark.parametrize(
    ("fields", "server", "block_size", "interval"),
    [
        ({}, {"preset": "auto"}, 528, 400),
        ({"kv_capacity": 520}, {"preset": "auto"}, 528, 536),
        ({"kv_capacity": 130}, {"preset": "auto"}, 16, 16),
        ({"kv_interval": 20}, {"preset": "auto"}, 528, 20),
        ({}, {"preset": "auto", "max_capacity": 128}, 528, 16),
        ({"kv_capacity": 128}, {}, 528, 16),
    ],
)
def test_only_auto_fills_a_large_last_block(fields, server, block_size, interval):
    assert plan(fields, server, block_size=block_size).interval == interval


def test_the_largest_capacity_bounds_a_preset_and_forces_always():
    found = plan({}, {"preset": "auto", "max_capacity": 100}, length=4000)
    assert (found.capacity, found.pressure) == (100, False)


def test_only_a_capacity_that_the_request_did_not_name_is_raised():
    def with_system(length, fields=(), **more):
        prompt = Prompt(2000, 10, locate=lambda settings: [(0, length)])
        server = read_server({"capacity": 512, "protect_roles": "system"} | more)
        return plan_request(read_request(dict(fields)), server, Limits(8192, 16, 32, True), prompt)

    assert (with_system(100).capacity, with_system(100).raised) == (512, False)
    raised = with_system(700)
    assert (raised.capacity, raised.protection.suffix, raised.raised) == (700 + 51 + 256, 51, True)
    assert with_system(700, max_capacity=800).capacity == 800
    for refused in ({"fields": {"kv_capacity": 512}}, {"max_capacity": 600}):
        with pytest.raises(SettingError, match="more than kv_capacity"):
            with_system(700, **refused)


@pytest.mark.parametrize(
    "raw",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        '# Tiers\n[Tight]\nKV-Capacity = "96"\nWhen = "Always"',
        'tight = {kv_capacity = 96.0, when = "always"}',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_presets(tmp_path, raw):
    assert read(tmp_path, raw).presets == read(tmp_path, CLEAN).presets != {}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (CLEAN.encode("utf-16"), "TOML in UTF-8"),
        ("capacity = 96", "not a table"),
        ("[a]\ncapacty = 96", "Did you mean capacity"),
        ("[a]\npreset = 'auto'", "preset"),
        ("[a]\ncapacity = 9\n[A]\ncapacity = 8", "twice"),
        ('["a:b"]', "must be a name"),
        ("#" * (presets.MAX_FILE_BYTES + 1), "larger than"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, raw, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, raw)
