"""A trained model copies values into JSON, in a pool that is too short for its requests."""

import pytest

from benchmarks import fleet

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def test_with_no_eviction_field_auto_gives_the_full_caches_tokens():
    runs, invoices = fleet.serve("invoices", presets=("auto",))
    stock, auto = ([answer.token_ids for answer in run.answers] for run in runs.values())
    assert runs["auto"].at_once < len(invoices) == 16
    assert auto == stock
