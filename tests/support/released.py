"""What commit 74360fb offered and computed. Run there, this wrote `tests/released`."""

import importlib
import inspect
import json
import pkgutil
import sys
import tempfile
from pathlib import Path

from tests.support import engines, models
from tests.support.models import tokens

FOLDER = Path(__file__).parents[1] / "released"
PACKAGES = ("vllm_kvevict", "kvevict_server", "kvevict_loadtest")
POLICIES = ("snapkv", "adakv", "pyramidkv", "restkv", "h2o", "tova", "quest", "keydiff", "lru")
POLICIES += ("streaming", "random")


def batch(llm):
    """The tokens, log-probabilities and blocks of a mixed batch."""
    cases = [(tokens(70), None), (tokens(30), {"kv_capacity": 200})]
    for i, policy in enumerate(POLICIES):
        fields = {"kv_policy": policy, "kv_capacity": 48 + 3 * i, "kv_window": 8, "kv_pool": 5}
        cases.append((tokens(120 + i), fields | {"kv_protect_spans": [30, 36]}))
        cases.append((tokens(200 + i), fields | {"kv_prefill": "chunked", "kv_chunk": 40}))
    llm.reset_prefix_cache()
    return [
        {
            "tokens": list(output.token_ids),
            "logprobs": [
                top[t].logprob for t, top in zip(output.token_ids, output.logprobs, strict=True)
            ],
            "block": getattr(result, "kv_eviction", None),
        }
        for result in engines.generate(llm, cases, max_tokens=36)
        for output in result.outputs
    ]


def parameters(function):
    """Their names, with a `=` after the optional ones."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return " ".join(
        stars.get(p.kind, "") + p.name + "=" * (p.default is not p.empty) for p in found
    )


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith(PACKAGES)


def names():
    """By module: each name, and the parameters of the project's functions, classes and methods."""
    found = {}
    for package in PACKAGES:
        walk = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        for path in (package, *(module.name for module in walk)):
            module = importlib.import_module(path)
            found[path] = own = {}
            for name, value in vars(module).items():
                if name.startswith("_"):
                    continue
                own[name] = parameters(value) if _is_ours(value) and callable(value) else None
                if inspect.isclass(value) and value.__module__ == path:
                    for member in vars(value):
                        if not member.startswith("_"):
                            method = getattr(value, member, None)
                            own[f"{name}.{member}"] = (
                                parameters(method) if inspect.isroutine(method) else None
                            )
    return found


def _write(name, rows):
    (Path(sys.argv[1]) / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        engines.offline(models.save("llama", Path(folder, "llama"))) as llm,
    ):
        _write("batch.jsonl", batch(llm))
    _write("names.jsonl", names().items())
