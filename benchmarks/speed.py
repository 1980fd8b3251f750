"""`make bench`: what eviction gains and costs, as ratios within one run. Needs a quiet machine."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import psutil
import torch

from benchmarks.engines import MODEL, WORKLOADS, decode_steps, engine, prompts, seconds
from benchmarks.peers import ask_peer
from vllm_kvevict import policies

BATCH, CAPACITY, INTERVAL = 16, 256, 32
STAGGER = INTERVAL // BATCH
"""Steps between arrivals. Each cut then falls in a step of its own, which is the dearest case."""


def roomy(plugin: bool) -> Any:
    return engine(32768, plugin)


def rate_ratio(ours: Iterator[float], baseline: Iterator[float], steps: int) -> float:
    """Two engines take turns, step by step, so that the machine's drift falls on both."""
    with closing(ours), closing(baseline):
        pairs = list(itertools.islice(zip(ours, baseline, strict=False), steps))
    return sum(pair[1] for pair in pairs) / sum(pair[0] for pair in pairs)


def decode_ratio(fields: dict[str, Any] | None, steps: int) -> float:
    """Against plain requests of the same mean length, on an engine with the plugin off."""
    plain = prompts(BATCH, CAPACITY + INTERVAL // 2 - (steps + INTERVAL) // 2)
    ours = decode_steps(roomy(True), prompts(BATCH, 320) if fields else plain, fields, STAGGER)
    return rate_ratio(ours, decode_steps(roomy(False), plain, None, STAGGER), steps)


def first_token_ratio(fields: dict[str, Any], rounds: int) -> float:
    time = functools.partial(seconds, roomy(True), prompts(1, 2048), 1)
    return statistics.median(time(fields) / time(None) for _ in range(rounds))


def workloads(with_peers: bool = False, only: str | None = None) -> None:
    """Output tokens a second, prefill included."""
    print("| Workload | Engine | Output tokens/s | Ours over it |\n|---|---|---|---|")
    for name, load in WORKLOADS.items():
        if only not in (None, name):
            continue
        llm, batch = engine(load["pool"]), prompts(load["requests"], load["prompt"])
        arms = {
            f"ours, {policy}": {"kv_capacity": load["capacity"], "kv_policy": policy}
            for policy in ("snapkv", "readahead")
        } | {"ours, full cache": None}
        times = {arm: seconds(llm, batch, load["output"], fields) for arm, fields in arms.items()}
        job = load | {"model": MODEL, "prompts": batch, "threads": torch.get_num_threads()}
        for peer in ("kvpress", "openvino") if with_peers else ():
            times[peer] = ask_peer(peer, "speed", job)
        for arm, took in times.items():
            rate, ratio = len(batch) * load["output"] / took, took / times["ours, snapkv"]
            print(f"| {name} | {arm} | {rate:.1f} | {ratio:.2f} |", flush=True)


def overheads() -> None:
    fields = {"kv_capacity": CAPACITY}
    print("| Measure | Ratio |\n|---|---|")
    print(f"| Decode rate, evicting over plain | {decode_ratio(fields, 192):.3f} |")
    print(f"| Decode rate of plain requests, plugin on over off | {decode_ratio(None, 192):.3f} |")
    print(f"| First-token time, evicting over plain | {first_token_ratio(fields, 7):.3f} |")


def growth() -> None:
    """Output tokens 192 to 320 against 2,432 to 2,560, each beside the same plain requests."""
    pool = roomy(True).llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    marks = []
    with closing(decode_steps(roomy(True), prompts(4, 64), {"kv_capacity": 128})) as steps:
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


def by_policy() -> None:
    print("| Policy | Decode rate over plain | First-token time over plain |\n|---|---|---|")
    for name in policies.registry():
        fields = {"kv_policy": name, "kv_capacity": CAPACITY}
        print(
            f"| {name} | {decode_ratio(fields, 64):.2f} | {first_token_ratio(fields, 3):.2f} |",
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


def estimate() -> None:
    """Llama-3.1-8B in bfloat16 on an H100, if a decode step takes as long as its bytes do."""
    bandwidth, weights, per_token, pool = 3.35e12, 16.1e9, 2 * 32 * 8 * 128 * 2, 52e9
    print(
        "| Estimate: tokens held | Requests at once | Decode tokens/s | Eviction's share of bytes |"
    )
    print("|---|---|---|---|")
    for held, interval in ((32768, 0), (8192, 0), (4096, 512), (1024, 128)):
        batch = min(int(pool / (per_token * (held + interval))), 256)
        read = batch * per_token * (held + interval / 2)
        # A cut reads the keys twice, and moves at most `interval` entries.
        evicting = batch * per_token * (held + 3 * interval) / interval if interval else 0
        moved, name = weights + read + evicting, f"C = {held}" if interval else f"{held}, in full"
        print(f"| {name} | {batch} | {batch * bandwidth / moved:.0f} | {evicting / moved:.1%} |")


PARTS = {part.__name__: part for part in (workloads, overheads, growth, by_policy, steps, estimate)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--peers", action="store_true", help="run the workloads on them too")
    parser.add_argument("--workload", choices=WORKLOADS, help="run only this one")
    args = parser.parse_args()
    for name in args.parts or PARTS:
        workloads(args.peers, args.workload) if name == "workloads" else PARTS[name]()
        print()


if __name__ == "__main__":
    main()
