"""`--kv-preset auto` against stock vLLM with the same pool. Needs a quiet machine."""

import argparse
import time
import uuid
from collections.abc import Iterator
from typing import Any

from benchmarks.engines import WORKLOADS, engine, prompts

LOADS = {"room": {"requests": 16, "prompt": 512, "output": 256, "pool": 32768}, **WORKLOADS}
AUTO = {"kv_preset": "auto"}


def steps(llm: Any, load: dict[str, int], fields: Any, found: dict[str, Any]) -> Iterator[None]:
    """Runs the load a step at a time, and adds up what it sees in `found`."""
    from vllm import SamplingParams

    core, salt = llm.llm_engine, uuid.uuid4().hex
    scheduler = core.engine_core.engine_core.scheduler
    options = {"temperature": 0, "ignore_eos": True, "extra_args": fields}
    for i, tokens in enumerate(prompts(load["requests"], load["prompt"])):
        prompt = {"prompt_token_ids": tokens, "cache_salt": salt}
        core.add_request(str(i), prompt, SamplingParams(max_tokens=load["output"], **options))
    requests = list(scheduler.requests.values())
    found |= {"seconds": 0.0, "at once": 0, "outputs": {}}
    while core.has_unfinished_requests():
        began = time.perf_counter()
        outputs = core.step()
        found["seconds"] += time.perf_counter() - began
        found["at once"] = max(found["at once"], len(scheduler.running))
        found["outputs"] |= {each.request_id: each for each in outputs if each.finished}
        yield
    found["preempted"] = sum(request.num_preemptions for request in requests)


def compare(name: str) -> None:
    """The engines take turns, so that the machine's drift falls on both."""
    load, stock, auto = LOADS[name], {}, {}
    runs = [
        (stock, steps(engine(load["pool"], plugin=False), load, None, stock)),
        (auto, steps(engine(load["pool"]), load, AUTO, auto)),
    ]
    while runs:
        run = min(runs, key=lambda run: run[0].get("seconds", 0))
        if next(run[1], True):
            runs = [other for other in runs if other is not run]
    for arm, found in (("stock", stock), ("auto", auto)):
        outputs = found["outputs"]
        cut = sum(
            bool((getattr(o, "kv_eviction", 0) or {}).get("evicted_tokens"))
            for o in outputs.values()
        )
        same = sum(
            each.outputs[0].token_ids == stock["outputs"][key].outputs[0].token_ids
            for key, each in outputs.items()
        )
        rate = load["requests"] * load["output"] / found["seconds"]
        cells = [name, arm, f"{rate:.1f}", f"{stock['seconds'] / found['seconds']:.3f}"]
        cells += [found["at once"], found["preempted"], cut, f"{same} of {len(outputs)}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", help=f"any of {', '.join(LOADS)}; default: all")
    names = parser.parse_args().loads or LOADS
    print("| Load | Arm | Tokens/s | Over stock | At once | Preempted | Cut | Same tokens |")
    print("|---" * 8 + "|")
    for name in names:
        compare(name)


if __name__ == "__main__":
    main()
