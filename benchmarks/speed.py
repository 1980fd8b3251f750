"""`make bench`: what eviction gains and costs, as ratios within one run. Needs a quiet machine."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import psutil
import torch

from benchmarks.engines import (
    MODEL,
    WORKLOADS,
    decode_steps,
    engine,
    made_up_head_scores,
    prompts,
    seconds,
)
from benchmarks.peers import ask_peer
from tests.support.passkeys import passkeys
from vllm_kvevict import policies
from vllm_kvevict.planning.plan import Plan
from vllm_kvevict.planning.protection.spans import Protection

BATCH = 16
CAPACITY = 256
INTERVAL = 32
STAGGER = INTERVAL // BATCH
"""Steps between arrivals. Each eviction then has a step of its own, which is the worst case."""
ROUNDS = 4
STRETCH = 32
DECODE_STEPS = 192
RECALL = {"kv_policy": "recall", "kv_capacity": 64}
PEERS = ("openvino", "kvpress")


def roomy(plugin: bool) -> Any:
    return engine(32768, plugin)


def rate_ratio(ours: Iterator[float], baseline: Iterator[float], steps: int) -> float:
    """Two engines take turns, step by step, so that the machine's drift falls on both."""
    with closing(ours), closing(baseline):
        pairs = list(itertools.islice(zip(ours, baseline, strict=False), steps))
    return sum(pair[1] for pair in pairs) / sum(pair[0] for pair in pairs)


def decode_ratio(fields: dict[str, Any] | None) -> float:
    """Against plain requests of the same mean length, on an engine with the plugin off."""
    plain = prompts(BATCH, CAPACITY + INTERVAL // 2 - (DECODE_STEPS + INTERVAL) // 2)
    fields = fields and fields | {"kv_delay": 0}  # so that all have evicted when timing begins
    ours = decode_steps(roomy(True), prompts(BATCH, 320) if fields else plain, fields, STAGGER)
    return rate_ratio(ours, decode_steps(roomy(False), plain, None, STAGGER), DECODE_STEPS)


def first_token_ratio(fields: dict[str, Any], rounds: int) -> float:
    first = functools.partial(seconds, roomy(True), prompts(1, 2048), 1)
    return statistics.median(first(fields) / first(None) for _ in range(rounds))


def limit_seconds(load: dict[str, int], prefill: float) -> float:
    """The full prefill, then plain requests that hold what evicting ones do, step for step."""
    plan = Plan(
        "snapkv", load["capacity"], load["prompt"], max(load["capacity"] // 8, 16), Protection()
    )
    held = [plan.num_kept(load["prompt"] + step) for step in range(load["output"] - 1)]
    batch = prompts(load["requests"], round(statistics.mean(held)) - STRETCH // 2)
    total = 0.0
    for _ in range(ROUNDS):
        with closing(decode_steps(roomy(False), batch)) as each:
            total += sum(itertools.islice(each, STRETCH))
    return prefill + total / (ROUNDS * STRETCH) * len(held)


def workloads(peers: Sequence[str] = (), only: str | None = None) -> None:
    """Output tokens a second, prefill included."""
    print("| Workload | Engine | Output tokens/s | Ours over it |\n|---|---|---|---|")
    for name, load in WORKLOADS.items():
        if only not in (None, name):
            continue
        llm = engine(load["pool"])
        batch = prompts(load["requests"], load["prompt"])
        ours = functools.partial(seconds, llm, batch, load["output"])
        job = load | {"model": MODEL, "prompts": batch, "threads": torch.get_num_threads()}
        times = {"the limit": limit_seconds(load, seconds(roomy(False), batch, 1))}
        times["ours, snapkv"] = ours({"kv_policy": "snapkv", "kv_capacity": load["capacity"]})
        for peer in peers:
            times[peer] = ask_peer(peer, "speed", job)["seconds"]
        times["ours, full cache"] = ours(None)
        for arm, took in times.items():
            rate = len(batch) * load["output"] / took
            ratio = took / times["ours, snapkv"]
            print(f"| {name} | {arm} | {rate:.1f} | {ratio:.2f} |", flush=True)


def equally_long_passkeys(tokenizer: Any, length: int) -> list[tuple[list[int], str]]:
    """Return prompts and their keys. All have one length, for the sake of a static batch."""
    cases = []
    for each in passkeys(tokenizer, BATCH, seed=0, length=length + 9, num_sentences=length // 8):
        tokens = tokenizer.encode(each.prompt)
        cases.append((tokens[:48] + tokens[48 + len(tokens) - length :], each.key))
    return cases


def answers(peers: Sequence[str] = ()) -> None:
    """Correct answers a second, where answers end by themselves."""
    from vllm import SamplingParams

    load = {"prompt": 1024, "output": 128, "pool": 8192, "capacity": CAPACITY}
    llm = engine(load["pool"])
    tokenizer = llm.get_tokenizer()
    batch, keys = zip(*equally_long_passkeys(tokenizer, load["prompt"]), strict=True)
    job = load | {"model": MODEL, "prompts": batch, "threads": torch.get_num_threads()}

    def ours(fields: dict[str, Any] | None) -> dict[str, Any]:
        llm.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=load["output"], extra_args=fields)
        began = time.perf_counter()
        results = llm.generate(
            [{"prompt_token_ids": each} for each in batch], params, use_tqdm=False
        )
        outputs = [list(result.outputs[0].token_ids) for result in results]
        return {"seconds": time.perf_counter() - began, "outputs": outputs}

    seconds(llm, prompts(1, 320), 20, {"kv_policy": "readahead", "kv_capacity": 64})  # as peers do
    arms = {"ours, full cache": ours(None)}
    for name in ("snapkv", "readahead", "recall"):
        arms[f"ours, {name}"] = ours({"kv_policy": name, "kv_capacity": CAPACITY})
    for peer in peers:
        arms[peer] = ask_peer(peer, "speed", job | {"stop": tokenizer.eos_token_id})
    print("| Engine | Correct | Seconds | Correct answers/s |\n|---|---|---|---|")
    for arm, found in arms.items():
        texts = (
            tokenizer.decode(each).partition(tokenizer.eos_token)[0] for each in found["outputs"]
        )
        correct = sum(key in text for key, text in zip(keys, texts, strict=True))
        took = found["seconds"]
        print(f"| {arm} | {correct} of {BATCH} | {took:.1f} | {correct / took:.2f} |", flush=True)


def prefill() -> None:
    """The time to the first token of 8,000, over the full prefill's. The arms take turns."""
    llm = engine(16384, triangle_from=15, max_model_len=8192)
    chunked = {"kv_policy": "readahead", "kv_chunk_from": 1024}
    arms = {
        "full": {"kv_policy": "none"},
        "chunked, C = 256, chunks of 768": chunked | {"kv_capacity": 256, "kv_chunk": 768},
        "chunked, C = 128, chunks of 768": chunked | {"kv_capacity": 128, "kv_chunk": 768},
        "TriangleMix from layer 15": None,
    }
    rounds = [[seconds(llm, prompts(1, 8000), 1, f) for f in arms.values()] for _ in range(3)]
    print("| Prefill | Seconds | Speed over full |\n|---|---|---|")
    for index, name in enumerate(arms):
        ratio = statistics.median(each[0] / each[index] for each in rounds)
        print(f"| {name} | {statistics.median(each[index] for each in rounds):.1f} | {ratio:.2f} |")


def overheads() -> None:
    fields = {"kv_policy": "snapkv", "kv_capacity": CAPACITY}
    print("| Measure | Ratio |\n|---|---|")
    print(f"| Decode rate, evicting over plain | {decode_ratio(fields):.3f} |")
    print(f"| Decode rate of plain requests, plugin on over off | {decode_ratio(None):.3f} |")
    print(f"| First-token time, evicting over plain | {first_token_ratio(fields, 7):.3f} |")


def growth() -> None:
    """Output tokens 192 to 320 against 2,432 to 2,560, each beside the same plain requests."""
    pool = _pool(roomy(True))
    marks = []
    with closing(
        decode_steps(roomy(True), prompts(4, 64), {"kv_policy": "snapkv", "kv_capacity": 128})
    ) as steps:
        for skipped in (192, 2432 - 320):
            sum(itertools.islice(steps, skipped))
            window = (step for step in itertools.islice(steps, 128))
            rate = rate_ratio(window, decode_steps(roomy(False), prompts(4, 64)), 128)
            marks.append((1 / rate, pool.get_usage(), psutil.Process().memory_info().rss))
    print("| At ten times the output | Ratio |\n|---|---|")
    for name, early, late in zip(
        ("Time a token", "Blocks held", "Process memory"), *marks, strict=True
    ):
        print(f"| {name} | {late / early:.3f} |")


def recall() -> None:
    """Output rates with equal pools, prefill included."""
    print("| Under `recall` | Over the full cache |\n|---|---|")
    for name, load in WORKLOADS.items():
        batch = prompts(load["requests"], load["prompt"])
        llm = engine(load["pool"], host_memory="2GiB")  # for all the requests at once
        took = functools.partial(seconds, llm, batch, load["output"])
        print(f"| Output rate, {name} | {took(None) / took(RECALL):.2f} |", flush=True)


def recall_steps() -> None:
    """Decode steps under `recall`, and at ten times the usual length."""
    print(
        "| Requests x tokens | Full cache, ms | `recall`, ms | Rate over full | Blocks over full |"
    )
    print("|---" * 5 + "|")
    for count, length in ((8, 4096), (2, 800), (2, 8000)):
        engines = [engine(36864, plugin, max_model_len=8192) for plugin in (False, True)]
        batch = prompts(1, length) * count  # each has its own salt, and so its own blocks
        with (
            closing(decode_steps(engines[0], batch)) as full,
            closing(decode_steps(engines[1], batch, RECALL)) as ours,
        ):
            pairs = list(itertools.islice(zip(full, ours, strict=False), 96))
            blocks = [_pool(llm).get_usage() for llm in engines]
        times = [1000 * statistics.mean(each) for each in zip(*pairs, strict=True)]
        ratios = f"{times[0] / times[1]:.2f} | {blocks[1] / blocks[0]:.1%}"
        print(f"| {count} x {length} | {times[0]:.1f} | {times[1]:.1f} | {ratios} |", flush=True)


def _pool(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool


def by_policy(names: Sequence[str] = ()) -> None:
    print("| Policy | Decode rate over plain | First-token time over plain |\n|---|---|---|")
    made_up_head_scores(roomy(True))
    for name in names or policies.registry():
        fields = {"kv_policy": name, "kv_capacity": CAPACITY}
        print(
            f"| {name} | {decode_ratio(fields):.2f} | {first_token_ratio(fields, 2):.2f} |",
            flush=True,
        )


def steps() -> None:
    """The CPU platform by itself, with the plugin off."""
    print("| Work | |\n|---|---|")
    for count, length in ((8, 2048), (32, 256)):
        rate = count * length / seconds(roomy(False), prompts(count, length), 1)
        print(f"| Prefill, {count} x {length} | {rate:.0f} tokens/s |", flush=True)
    for count, length in ((8, 256), (32, 256), (8, 2048), (1, 2048)):
        with closing(decode_steps(roomy(False), prompts(count, length))) as each:
            step = statistics.median(itertools.islice(each, 30))
        print(f"| Decode step, {count} x {length} | {1000 * step:.0f} ms |", flush=True)


PARTS = {
    part.__name__: part
    for part in (
        workloads,
        answers,
        prefill,
        overheads,
        growth,
        recall,
        recall_steps,
        by_policy,
        steps,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="run them too; default: both")
    parser.add_argument("--workload", choices=WORKLOADS, help="run only this one")
    parser.add_argument("--policies", nargs="+", default=(), help="for by_policy; default: all")
    args = parser.parse_args()
    args.peers = () if args.peers is None else args.peers or PEERS
    given = {
        "workloads": (args.peers, args.workload),
        "answers": (args.peers,),
        "by_policy": (args.policies,),
    }
    for name in args.parts or PARTS:
        PARTS[name](*given.get(name, ()))
        print()


if __name__ == "__main__":
    main()
