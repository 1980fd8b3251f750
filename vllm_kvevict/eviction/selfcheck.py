"""Puts compiled kernels to use only once they have matched torch on this very device.

The check runs on a small random pool that is laid out like the real one, so it also compiles them.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_kvevict.cache.attention_params import KEY, QUERY, VALUE, AttentionParams
from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.cache.host_tier import HostTier
from vllm_kvevict.cache.kept import KeptEntries
from vllm_kvevict.cache.paged import PagedCache
from vllm_kvevict.cache.query_buffer import QueryBuffers, QueryLayout
from vllm_kvevict.eviction.pipeline import Pipeline
from vllm_kvevict.eviction.task import EvictionTask, QueryBuffer, TaskKind
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.base import AttentionSizes, Kernels, OwnAttention, backend
from vllm_kvevict.kernels.ragged import RaggedBatch
from vllm_kvevict.kernels.torch import sketch
from vllm_kvevict.kernels.torch.attention import attend_with_sketches
from vllm_kvevict.kernels.torch.backend import TorchKernels
from vllm_kvevict.planning.plan import Plan
from vllm_kvevict.planning.protection.spans import Protection

logger = logging.getLogger("vllm.kvevict")

KV_HEADS = 2
PAGE_SIZE = 16
PAGES_PER_REQUEST = 40
NUM_QUERIES = 32
"""As many as real requests have, so that the kernels take several blocks of them."""
NUM_ENTRIES = 1100
"""What the single operations read: more than Triton's normalizes in one program."""
_PROTECTION = Protection(((0, 19), (40, 44)), suffix=2)
_SNAPKV = Plan(
    "snapkv",
    96,
    600,
    8,
    _PROTECTION,
    num_recent=32,
    pool=5,
    num_queries=NUM_QUERIES,
    num_implicit=16,
)
PLANS = (
    _SNAPKV,
    replace(_SNAPKV, policy="readahead", prompt_tokens=130, num_recent=16, carries=True),
)
RECALL_PLAN = Plan("recall", 96, 600, 24, _PROTECTION, num_implicit=16, fetch=16)
"""Its second eviction finishes one stretch, and begins the next."""
HOST_PAGES = (7, 2, 5, 0, 8, 3, 6, 1, 4)
NUM_PAGES = (len(PLANS) + 1) * PAGES_PER_REQUEST
"""Those with entries. Each request's metadata follows, then one query buffer that all share."""
SIZES = AttentionSizes(max_num_tokens=1024, max_num_seqs=1, max_model_len=1024)
MAX_ERROR = 0.02
MIN_AGREEMENT = 0.95
"""Near ties may fall either way."""


def choose_kernels(name: str, layers: CachedLayers) -> Kernels:
    """Return the named back end for these layers, or torch's if it does not work here."""
    try:
        make = backend(name)
        check(make, layers)
    except Exception as problem:  # a compiler can fail in any way, and torch gives the same result
        logger.warning("KV eviction will use torch, not its compiled kernels: %r", problem)
        return TorchKernels(layers)
    return make(layers)


def check(make: Callable[[CachedLayers], Kernels], layers: CachedLayers) -> None:
    """Raise `ArithmeticError` unless these kernels compute and keep what torch's do."""
    ours = make(_random_layers(layers))
    reference = TorchKernels(_random_layers(layers))
    _check_recording(ours, reference)
    _require_close("operations", _results_of_ops(ours), _results_of_ops(reference))
    score_bytes = max(layers.queries.flat.dtype.itemsize, ours.min_memory_bytes)
    tasks, survivors = _evict_twice(ours, score_bytes)
    for found, true in zip(survivors, _evict_twice(reference, score_bytes)[1], strict=True):
        if len(found) != len(true) or len(found & true) < MIN_AGREEMENT * len(true):
            raise ArithmeticError(f"they keep {len(found & true)} of torch's {len(true)}")
    if layers.host and not sketch_error(Pipeline(ours), tasks[2]) <= MAX_ERROR:
        raise ArithmeticError("their sketches differ from torch's")
    if layers.host and not all(map(torch.equal, _on_host(ours), _on_host(reference))):
        raise ArithmeticError("they copy other entries to the host than torch does")
    if layers.cache.entry.kernels_can_decode and not isinstance(ours, TorchKernels):
        check_own_attention(ours, tasks[1])
        if layers.host:
            check_own_attention(ours, tasks[2])


def score_errors(
    pipeline: Pipeline, tasks: Sequence[EvictionTask], batch: RaggedBatch
) -> list[float]:
    """Return how far each task's scores in a batch are from its policy's own, in plain torch."""
    reference = Pipeline(TorchKernels(pipeline.layers))
    errors = []
    first = 0
    for task in tasks:
        true = reference.scored([task])
        own = slice(first, first + len(true.rows))
        first = own.stop
        is_scored = task.kind is not TaskKind.ACCUMULATE
        found = batch.scores[own] if is_scored else batch.policy_memory[own]
        errors.append(_error(found, true.scores if is_scored else true.policy_memory))
    return errors


def sketch_error(pipeline: Pipeline, task: EvictionTask) -> float:
    """Return how far the sketches that a task left are from torch's of the same host entries."""
    layers = pipeline.layers
    assert layers.host
    count = task.position - task.capacity
    lines = sketch.encode(*layers.host.read(task.host_pages, count))
    pairs = zip(
        pipeline.sketches(task), sketch.decode(lines, layers.sketch_layout, count), strict=True
    )
    return max(float(((found - true).norm() / true.norm()).nan_to_num(1)) for found, true in pairs)


def _on_host(kernels: Kernels) -> tuple[Tensor, Tensor]:
    assert kernels.layers.host
    return kernels.layers.host.read(HOST_PAGES, RECALL_PLAN.num_evicted(624))


def _error(found: Tensor, true: Tensor) -> float:
    """Return the mean error of each number, relative to it or to a tenth of the typical one."""
    floor = 0.1 * true.nan_to_num(0, 0, 0).abs().median() + 1e-12
    relative = ((found - true).abs() / (true.abs() + floor)).nan_to_num(1).clamp(max=1)
    return float(relative.masked_fill(found == true, 0).mean())


def _require_close(what: str, found: Tensor, true: Tensor) -> None:
    error = float(((found - true).abs() / (true.abs() + 1e-6)).max())
    if not error <= MAX_ERROR:
        raise ArithmeticError(f"their {what} differ from torch's by {error:.1e}")


def _made_up(real: Tensor | None) -> Tensor | None:
    if real is None:
        return None
    count = KV_HEADS * real.shape[-1]
    return torch.linspace(0.5, 2, count, device=real.device).view(1, KV_HEADS, -1)


def _metadata_pages(cache: PagedCache, index: int) -> range:
    """Return the pages for one request's metadata."""
    num_bytes = KeptEntries(0, _SNAPKV.capacity, _SNAPKV.capacity).num_bytes
    num_bytes += 2 * SIZES.max_model_len * cache.head_size  # more than any sketches take
    count = num_bytes // (cache.slot_bytes * PAGE_SIZE) + 1
    return range(NUM_PAGES + index * count, NUM_PAGES + (index + 1) * count)


def _buffer(cache: PagedCache, layout: QueryLayout) -> QueryBuffer:
    first = _metadata_pages(cache, len(PLANS) + 1).start
    count = NUM_QUERIES * layout.slots_per_query // PAGE_SIZE
    return QueryBuffer([range(first, first + count)], NUM_QUERIES)


def _random_layers(real: CachedLayers) -> CachedLayers:
    """Return one small layer with the format, the unit and the features of the real ones."""
    generator = torch.Generator().manual_seed(0)
    device = real.cache.device
    entry = real.cache.entry
    unit = real.cache.unit
    layout = replace(real.queries.layout, query_size=entry.head_size)
    num_pages = _buffer(real.cache, layout).pages[0][-1] + 1
    num_rows = num_pages * KV_HEADS * PAGE_SIZE
    rows = entry.encode(torch.randn(num_rows, entry.num_channels, generator=generator))
    pool = F.pad(rows.flatten(), (unit, 0)).to(device)[unit:]  # this offset gives it that unit
    cache = PagedCache([pool.view(-1, KV_HEADS, PAGE_SIZE, entry.width)], entry)
    metric = torch.eye(entry.value_size, device=device) + 1
    params = real.params
    host = real.host and HostTier(cache, real.host.allocate)
    if host:
        host.resize(len(HOST_PAGES))
    return CachedLayers(
        cache=cache,
        queries=QueryBuffers(cache, layout, [0], NUM_QUERIES + 1),
        cache_groups=real.upload([0]),
        scales=torch.full((1,), entry.head_size**-0.5, device=device),
        mean_metric=metric.repeat(1, KV_HEADS, 1, 1),
        metric_by_head=lambda *tile: metric.expand(1, KV_HEADS, 1, -1, -1)[tile],
        params=AttentionParams(
            params.logits_soft_cap, _made_up(params.sinks), _made_up(params.qkv_scales)
        ),
        host=host,
    )


def _random_queries(layers: CachedLayers, count: int) -> Tensor:
    size = (count, layers.cache.kv_heads * layers.num_queries_per_kv, layers.cache.head_size)
    numbers = torch.randn(size, generator=torch.Generator().manual_seed(1))
    return numbers.to(layers.cache.device, layers.queries.flat.dtype)


def _recorded(layers: CachedLayers) -> Tensor:
    tables = layers.page_tables([_buffer(layers.cache, layers.queries.layout).pages])
    return layers.queries.read(
        slice(None), slice(None), tables, layers.upload([range(NUM_QUERIES)])
    )


def _check_recording(ours: Kernels, reference: Kernels) -> None:
    """Fill both buffers. The last token has no place."""
    for kernels in (ours, reference):
        layers = kernels.layers
        tokens = layers.upload(range(NUM_QUERIES))
        tables = layers.upload([_buffer(layers.cache, layers.queries.layout).pages]).int()
        kernels.expect_queries(tokens, tables, 0 * tokens, tokens.flip(0))
        kernels.record(0, _random_queries(layers, NUM_QUERIES + 1))
    if not torch.equal(_recorded(ours.layers), _recorded(reference.layers)):
        raise ArithmeticError("they record other queries than torch does")


def _results_of_ops(kernels: Kernels) -> Tensor:
    """Run each operation that policies use, on entries of which the first three are padding."""
    layers = kernels.layers
    ops = kernels.ops
    every_layer = slice(None)
    tables = layers.page_tables([[range(NUM_PAGES)[::-1]]])
    rows = layers.cache.rows(every_layer, tables, 0, NUM_ENTRIES)
    queries = layers.prepare_queries(every_layer, every_layer, _recorded(layers))
    indices = torch.arange(NUM_ENTRIES, device=rows.device).expand_as(rows)
    padding = indices < 3
    num_visible = indices[..., :NUM_QUERIES] * (NUM_ENTRIES // (NUM_QUERIES - 1))
    keys = ops.keys(rows).float()
    high, low = ops.key_ranges(keys, indices // 2, NUM_ENTRIES)
    _, products = ops.latest_similar(keys.abs(), 9, 1e-3)
    return torch.cat(
        [
            ops.attention_sum(queries, rows, padding, layers.params),
            *ops.attention_votes(queries, rows, padding, layers.params, num_visible),
            ops.value_norms(rows, padding, layers.mean_metric),
            (high - low).sum(-1),
            products,
        ]
    )


def _evict_twice(
    kernels: Kernels, score_bytes: int
) -> tuple[list[EvictionTask], list[set[tuple[float, ...]]]]:
    """Return each request's last task, and its survivors' heads, positions and first elements."""
    layers = kernels.layers
    pipeline = Pipeline(kernels)
    plans = (*PLANS, RECALL_PLAN) if layers.host else PLANS
    requests = [pipeline.new_request(replace(plan, memory_bytes=score_bytes)) for plan in plans]
    buffer = _buffer(layers.cache, layers.queries.layout)
    for _ in range(2):
        tasks = []
        for index, request in enumerate(requests):
            end = request.plan.next_eviction(request.last_eviction).position
            pages = [range(index * PAGES_PER_REQUEST, (index + 1) * PAGES_PER_REQUEST)]
            metadata = [_metadata_pages(layers.cache, index)]
            task = EvictionTask(request, TaskKind.EVICT, end, pages, pages, metadata, buffer)
            tasks.append(replace(task, host_pages=HOST_PAGES))
        pipeline.run(tasks)
    found = []
    for kept in map(pipeline.survivors, tasks):
        present = kept.positions >= 0
        first_elements = layers.cache.data[kept.rows[present], 0]
        columns = (present.nonzero()[:, 1], kept.positions[present], first_elements)
        found.append(set(zip(*(column.tolist() for column in columns), strict=True)))
    return tasks, found


def check_own_attention(kernels: Kernels, task: EvictionTask) -> None:
    """Attend after an eviction: with one token, which is split, and with too many to be."""
    attention = kernels.own_attention(SIZES)
    # A near tie may fetch another entry. So the queries that fetch are too sharp for that to show.
    cases = ((0, 1.0), (task.plan.fetch, 3.0)) if task.plan.recalls else ((0, 1.0),)
    for num_tokens in (1, attention.max_split_sequences // KV_HEADS + 1):
        for fetch, sharpness in cases:
            error = attention_error(kernels, attention, task, num_tokens, fetch, sharpness)
            if not error <= MAX_ERROR:
                name = task.plan.policy
                raise ArithmeticError(f"their attention for {name} is off by {error:.1e}")


def attention_error(
    kernels: Kernels,
    attention: OwnAttention,
    task: EvictionTask,
    num_tokens: int,
    fetch: int = 0,
    sharpness: float = 1,
) -> float:
    """Return how far the first layer's attention to what a task left is from torch's."""
    layers = kernels.layers
    cache = layers.cache
    params = layers.params[0]
    num_added = 3
    tokens = np.tile(task.request.attention_columns(layers.sketch_layout), (num_tokens, 1))
    tokens[:, c.TOKEN] = range(num_tokens)
    tokens[:, c.TOKEN_NUM_ADDED] = num_added
    tokens[:, c.TOKEN_FETCH] = fetch
    attention.set_pages(0, task.metadata_pages, task.host_pages)
    attention.expect(tokens)
    table = layers.page_tables([task.target_pages])
    query = _random_queries(layers, num_tokens)
    out = torch.zeros_like(query)
    scale = sharpness * cache.head_size**-0.5
    attention.attend(0, table[0].int(), query, scale, out)

    def rescaled(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return params.rescale(keys[0].float(), KEY, 2), params.rescale(values[0].float(), VALUE, 2)

    pipeline = Pipeline(kernels)
    survivors = pipeline.survivors(task)
    added_rows = cache.rows(slice(None), table, task.capacity, task.capacity + num_added)[0]
    rows = torch.cat([survivors.rows, added_rows], -1)
    kept = rescaled(cache.keys(rows), cache.values(rows))
    visible = F.pad(survivors.positions[0] >= 0, (0, num_added), value=True)[:, None]
    queries = query.float().transpose(0, 1).unflatten(0, (cache.kv_heads, -1)) * scale
    queries = params.rescale(queries, QUERY, 3)
    if layers.host and task.plan.recalls:
        evicted = rescaled(*layers.host.read(task.host_pages, task.request.num_evicted_tokens))
        sketched = rescaled(*pipeline.sketches(task))
        true = attend_with_sketches(params, queries, kept, visible, evicted, sketched, fetch)
    else:
        true = params.attend(queries, *kept, visible)
    return float((out - true.flatten(0, 1).transpose(0, 1)).norm() / true.norm())
