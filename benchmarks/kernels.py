"""Checks and times Triton's kernels on a GPU: evictions beside torch's, and our attention.

It needs only torch and Triton: `python -m benchmarks.kernels`. The shapes are those of 8 layers of
real models. `--rehearsal` runs tiny ones on the CPU, under `TRITON_INTERPRET=1`. The host tier lies
on the device here, so only `benchmarks.gpu` times the way to the host.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tests.support.counting import BLOCK, MODELS, Model, next_task
from vllm_kvevict.cache.host_tier import HOST_PAGE_SIZE
from vllm_kvevict.eviction import selfcheck
from vllm_kvevict.eviction.pipeline import Pipeline
from vllm_kvevict.eviction.task import EvictionTask
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.base import backend

SHAPES = {name: replace(MODELS[name], layers=8) for name in ("Llama-3.1-8B", "Llama-3.3-70B, TP=4")}
CASES = ((1, 32768, 4096), (8, 32768, 4096), (64, 1136, 1024))
"""Requests, the entries that each holds, and its capacity."""
REHEARSAL = {"rehearsal": Model(0, 1, 4, 2, 64, 64, max_model_len=128, head_size=16)}
ROUNDS = 3
MIN_AGREEMENT = 0.98
"""The share of torch's survivors that Triton must keep. Near ties may fall either way."""
FAILED = "FAILED"
SKETCH_SHARE = (4 + 2) / (16 + 16)


def milliseconds(work: Callable[[], object], device: str) -> float:
    """Return the least time of a few runs."""
    times = []
    for _ in range(ROUNDS):
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - began)
    return 1000 * min(times)


def evict(pipeline: Pipeline, model: Model, policy: str, *case: int) -> list[EvictionTask]:
    num_requests, length, capacity = case
    plan = replace(model.plan(policy, length, capacity), delay=0)
    tasks = [next_task(pipeline.new_request(plan))]
    while len(tasks) < num_requests:
        tasks.append(next_task(pipeline.new_request(plan), first_page=tasks[-1].pages[0].stop))
    pipeline.run(tasks)
    return tasks


def survivors(pipeline: Pipeline, model: Model, policy: str, *case: int) -> tuple[Tensor, int]:
    """Evict from the same random pool each time, and count how often the host waited.

    Each survivor of the last request is one number: its head, its position and its first element.
    """
    cache = pipeline.layers.cache
    cache.flat.normal_(generator=torch.Generator(cache.device).manual_seed(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if cache.flat.is_cuda:
            torch.cuda.set_sync_debug_mode("warn")
        tasks = evict(pipeline, model, policy, *case)
        if cache.flat.is_cuda:
            torch.cuda.set_sync_debug_mode("default")
    kept = pipeline.survivors(tasks[-1])
    present = kept.positions.flatten(0, 1) >= 0
    places = present.nonzero()[:, 0] * tasks[-1].end + kept.positions.flatten(0, 1)[present]
    bits = cache.data[kept.rows.flatten(0, 1)[present], 0].float().view(torch.int32)
    num_waits = sum("called a synchronizing" in str(each.message) for each in caught)
    return (places << 32) + bits, num_waits


def verdict(plain: Pipeline, fast: Pipeline, model: Model, policy: str, *case: int) -> str:
    """Say how far Triton keeps what torch does, or what is wrong with it."""
    true, _ = survivors(plain, model, policy, *case)
    runs = [survivors(fast, model, policy, *case) for _ in range(ROUNDS)]
    found, num_waits = runs[-1]
    agreement = float(torch.isin(true, found).float().mean())
    if not all(torch.equal(other, found) for other, _ in runs):
        return f"{FAILED}: repeats differ"
    if num_waits:
        return f"{FAILED}: the host waited {num_waits} times"
    return f"{agreement:.2%}" if agreement >= MIN_AGREEMENT else f"{FAILED}: {agreement:.2%}"


def attention_step(
    pipeline: Pipeline, model: Model, tasks: list[EvictionTask]
) -> Callable[[], None]:
    """Return one decode step's attention for these requests, as a CUDA graph on a GPU."""
    layers = pipeline.layers
    attention = model.own_attention(pipeline)
    error = selfcheck.attention_error(pipeline.kernels, attention, tasks[0], num_tokens=1)
    if not error < selfcheck.MAX_ERROR:
        sys.exit(f"Our attention differs from torch's by {error:.1e}.")
    tokens = np.stack([task.request.attention_columns(layers.sketch_layout) for task in tasks])
    tokens[:, [c.TOKEN, c.TOKEN_TO_REQ, c.TOKEN_REQ_INDEX]] = np.arange(len(tasks))[:, None]
    for index, task in enumerate(tasks):
        attention.set_pages(index, task.metadata_pages, task.host_pages)
    attention.expect(tokens)
    table = layers.upload([task.pages[0] for task in tasks]).int()
    query = layers.queries.flat.new_ones(len(tasks), model.heads, model.head_size)
    out = torch.empty_like(query)

    def step() -> None:
        for layer in range(model.layers):
            attention.attend(layer, table, query, 0.1, out)

    step()
    if not query.is_cuda:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)[0]  # `step` keeps its tensors alive


def measure(name: str, model: Model, cases: tuple[tuple[int, ...], ...], device: str) -> bool:
    """Print one shape's table, and say whether every eviction was right."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    pool_tokens = max(count * (2 * length + 8 * BLOCK) for count, length, _ in cases)
    fast = model.pipeline(pool_tokens, "triton", device, dtype)
    fast.layers.host.resize(pool_tokens // HOST_PAGE_SIZE + 1)
    cache = fast.layers.cache
    selfcheck.check(backend("triton"), fast.layers)
    plain = Pipeline(backend("torch")(fast.layers))
    copy = partial(torch.empty_like(cache.flat).copy_, cache.flat)
    bytes_per_ms = 2 * cache.flat.nbytes / milliseconds(copy, device)
    print(f"\n{name}: the kernels match torch. A copy moves {bytes_per_ms / 1e6:.0f} GB/s.\n")
    print("| Work | torch, ms | Triton, ms | Share of bandwidth | Torch's survivors |")
    print("|---" * 5 + "|")
    verdicts = []
    token_bytes = model.footprint.token_bytes
    for count, length, capacity in cases:
        for policy in ("snapkv", "readahead", "recall"):
            verdicts.append(verdict(plain, fast, model, policy, count, length, capacity))
            runs = (
                partial(evict, p, model, policy, count, length, capacity) for p in (plain, fast)
            )
            slow, quick = (milliseconds(run, device) for run in runs)
            share = count * length * token_bytes / quick / bytes_per_ms
            label = f"`{policy}`, {count} x {length} to {capacity}"
            figures = f"{slow:.2f} | {quick:.2f} | {share:.0%} | {verdicts[-1]}"
            print(f"| {label} | {figures} |", flush=True)
        tasks = evict(fast, model, "readahead", count, length, capacity)
        quick = milliseconds(attention_step(fast, model, tasks), device)
        share = count * capacity * token_bytes / quick / bytes_per_ms
        print(f"| Uneven attention, {count} x {capacity} | | {quick:.3f} | {share:.0%} | |")
        tasks = evict(fast, model, "recall", count, length, capacity)
        quick = milliseconds(attention_step(fast, model, tasks), device)
        num_read = capacity + (length - capacity) * SKETCH_SHARE
        share = count * num_read * token_bytes / quick / bytes_per_ms
        print(f"| Attention under `recall`, {count} x {length} | | {quick:.3f} | {share:.0%} | |")
    return not any(each.startswith(FAILED) for each in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true")
    if parser.parse_args().rehearsal:
        passed = [measure(*each, ((2, 80, 48),), "cpu") for each in REHEARSAL.items()]
    elif not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    else:
        passed = [measure(*each, CASES, "cuda") for each in SHAPES.items()]
    if not all(passed):
        sys.exit("Some evictions were wrong.")


if __name__ == "__main__":
    main()
