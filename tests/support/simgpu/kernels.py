"""`python -m tests.support.simgpu.kernels PART` checks the kernels in Triton's interpreter."""

import sys
from dataclasses import replace

import torch
import triton
import triton.language as tl

from tests.support import counting, pipelines
from tests.support.simgpu import interpreter, races
from vllm_kvevict.cache import formats
from vllm_kvevict.cache.attention_params import PLAIN, AttentionParams
from vllm_kvevict.cache.paged import PagedCache
from vllm_kvevict.engine.cache_formats import Int4
from vllm_kvevict.eviction import selfcheck
from vllm_kvevict.eviction.pipeline import Pipeline
from vllm_kvevict.kernels.numba.ops import NumbaOps
from vllm_kvevict.kernels.torch.backend import TorchKernels
from vllm_kvevict.kernels.torch.ops import TorchOps
from vllm_kvevict.kernels.triton import attention, backend, ops, support


def compare_ops(kind, dtype, size, group, num_queries, length, token_major):
    pool = torch.randn(2, 40, 2, 16, 2 * size).to(dtype)
    if token_major:
        pool = pool.transpose(2, 3).contiguous().transpose(2, 3)
    cache = pipelines.plain_cache(pool.unbind())
    both = (TorchOps(cache), kind(cache))
    rows = cache.rows(slice(0, 2), torch.randperm(40).expand(1, 2, -1), 0, length)
    queries = torch.randn(1, 2, 2, group, num_queries, size) / 2
    num_padding = torch.randint(length - num_queries + 1, (1, 2, 2, 1))
    for padding in (None, torch.arange(length) < num_padding):
        sums = [each.attention_sum(queries, rows, padding, PLAIN) for each in both]
        torch.testing.assert_close(*sums, rtol=1e-4, atol=1e-6)
        num_visible = torch.randint(length + 1, (1, 2, 2, num_queries)).sort().values
        votes = [each.attention_votes(queries, rows, padding, PLAIN, num_visible) for each in both]
        torch.testing.assert_close(*votes, rtol=1e-4, atol=1e-6)
        root = torch.randn(2, 2, size, size)
        norms = [each.value_norms(rows, padding, root @ root.mT) for each in both]
        torch.testing.assert_close(*norms, rtol=1e-4, atol=1e-6)


def decode_every_byte():
    """The kernels' own decoding of fp8, against torch's."""
    stored = torch.arange(256, dtype=torch.uint8)
    for dtype, code in formats.FP8_CODES.items():
        true = stored.view(dtype).float()
        found = torch.empty(256)
        _decode[(1,)](stored, found, code)
        assert torch.equal(found[true.isfinite()], true[true.isfinite()]), dtype


@triton.jit
def _decode(stored, out, CODE: tl.constexpr):
    rows = tl.arange(0, 16) * 16
    d = tl.arange(0, 16)[None, :]
    tl.store(out + rows[:, None] + d, support.load(stored + rows, rows >= 0, d, 0, 16, CODE))


def pass_the_self_check(entry, recalls=True):
    """With a soft cap, sinks and scales, too."""
    cache = PagedCache([entry.encode(torch.zeros(1, 1, 1, entry.num_channels))], entry)
    params = AttentionParams(8.0, torch.ones(1, 1, 2), torch.ones(1, 1, 3))
    selfcheck.MAX_ERROR = 1e-4
    selfcheck.check(
        backend.TritonKernels, pipelines.cached_layers(cache, params=params, recalls=recalls)
    )


def match_torch():
    decode_every_byte()
    pass_the_self_check(formats.ScaledPerToken(32, torch.int8))
    pass_the_self_check(Int4(32, torch.uint8), recalls=False)
    ops.SPLIT = 128
    for kind in (NumbaOps, ops.TritonOps):
        compare_ops(kind, torch.float32, 16, 1, 1, 5, False)
        compare_ops(kind, torch.float16, 24, 3, 32, 300, True)
        compare_ops(kind, torch.bfloat16, 64, 2, 129, 129, False)
        compare_ops(kind, torch.float32, 32, 4, 7, 257, True)
    with pipelines.outside_policies():
        pipelines.compare("triton", 1, ["readahead", "pyramidkv", "outsider"], 4)
    with pipelines.wild_scores():
        pipelines.compare("triton", 0, ["adakv", "streaming"], 2, flat=True)


def have_no_race():
    """The pool has over 2**32 rows, so a 32-bit offset would show too."""
    ops.BLOCK_Q = 16  # so that the queries take several blocks
    with races.detecting() as (found, kernels), pipelines.outside_policies():
        pipelines.compare("triton", 1, ["readahead", "h2o", "recall"], 3, num_unused_pages=2**24)
    assert not found, found
    assert len(kernels) == 15, kernels


def carry_scores_in_two_bytes():
    """After a scoring pass and after an eviction, each is the nearest bfloat16 to the float32."""
    wide = replace(selfcheck.PLANS[1], capacity=40, prompt_tokens=70, num_queries=7, num_recent=4)
    pages = [[range(1, 20), range(20, 39)]]
    side_pages = [([range(40, 45), range(45, 50)], [range(50, 55), range(55, 60)])]
    for plan in (wide, replace(wide, delay=12)):
        for name in ("torch", "triton"):
            held = []
            for size in (4, 2):
                side = pipelines.Side([replace(plan, memory_bytes=size)], "LBHNC", name)
                held += side.step([plan.next_eviction()], pages, pages, side_pages, seed=0)
            exact, rounded = (each.policy_memory for each in held)
            assert torch.equal(rounded, exact.bfloat16().float())
            assert not torch.equal(rounded, exact)


def would_race_without_barriers():
    with races.detecting(heed_barriers=False) as (found, _):
        pipelines.compare("triton", 1, ["readahead"], 1)
    assert found


def fill_the_device():
    """One 32K request at 4,096, with the KV heads of Llama-8B and of a rank of 70B at TP=4."""
    attention.num_multiprocessors = lambda device: counting.MULTIPROCESSORS
    for kv_heads, policy in ((8, "readahead"), (2, "recall")):
        model = counting.Model(0, 1, 2 * kv_heads, kv_heads, 1, 1, 40_000, head_size=16)
        pipeline = model.pipeline(48_000, dtype=torch.float32, device="cpu")
        pipeline.layers.cache.flat.normal_()
        pipeline.layers.host.resize(520)
        task = counting.next_task(pipeline.new_request(model.plan(policy, 32768, 4096)))
        Pipeline(TorchKernels(pipeline.layers)).run([task])
        uneven = model.own_attention(pipeline)
        uneven.parts.zero_()
        assert selfcheck.attention_error(pipeline.kernels, uneven, task, 1, fetch=16) < 1e-4
        num_with_entries = int((uneven.parts[:, 0, -1] > 0).sum())
        print(f"{kv_heads} KV heads: {num_with_entries} programs attend")
        assert num_with_entries >= counting.MULTIPROCESSORS


if __name__ == "__main__":
    interpreter.speed_up()
    torch.manual_seed(0)
    backend.BLOCK = 64  # so that segments take several
    backend.MOVE_BLOCK = 64
    globals()[sys.argv[1]]()
    print("They do.")
