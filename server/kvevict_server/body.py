"""Finds the eviction fields of a request body, wherever the client put them."""

import json
import re

from vllm_kvevict.engine.frontend.exchange import Exchange
from vllm_kvevict.errors import bad_value
from vllm_kvevict.planning.settings import eviction_fields

_WORTH_PARSING = re.compile(rb'"(?:[kK][vV][_-]|use_beam_search)')


def read_body(raw: bytes, http: Exchange) -> None:
    if not _WORTH_PARSING.search(raw):
        return
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return  # vLLM reports it
    if not isinstance(body, dict):
        return
    http.beam_search = body.get("use_beam_search") in (True, "true")
    # `extra_body` is an argument of the OpenAI client, which people also send as it is.
    extra = body["extra_body"] if isinstance(body.get("extra_body"), dict) else {}
    for place in (body.get("vllm_xargs"), body, extra.get("vllm_xargs"), extra):
        for name, value in eviction_fields(place if isinstance(place, dict) else None).items():
            if value is not None and http.fields.setdefault(name, value) != value:
                http.error = bad_value(name, value, "is given twice, with different values")
