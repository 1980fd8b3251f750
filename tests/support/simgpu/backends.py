"""Torch in place of the CUDA attention kernels, under vLLM's own builders and `forward` methods."""

import functools

import torch

from tests.support.simgpu.graphs import kernel


def _attend(q, k, v, out, bounds, lengths, longest, table, scale, window):
    """`k`, `v`: `[pages, page_size, kv_heads, size]`. A `window` of -1 is none."""
    assert longest >= lengths.max()
    bounds = bounds.tolist()
    for row, length in enumerate(lengths.tolist()):
        first, last = bounds[row : row + 2]
        if first < last and length:  # else the row is padding
            slots = torch.arange(length)
            age = slots[first - last :, None] - slots
            where = table[row, slots // k.shape[1]].long(), slots % k.shape[1]
            out[first:last] = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(0, 1) for x in (q[first:last], k[where], v[where])),
                attn_mask=(age >= 0) & (age <= (length if window < 0 else window)),
                scale=scale,
                enable_gqa=True,
            ).transpose(0, 1)


@kernel
def write_cache(key, value, key_cache, value_cache, slots, *options):
    real = slots >= 0
    where = slots[real] // key_cache.shape[1], slots[real] % key_cache.shape[1]
    key_cache[where], value_cache[where] = key[: len(real)][real], value[: len(real)][real]


@kernel
def _flash_attention(q, k, v, out, cu_seqlens_q, seqused_k, max_seqlen_k, block_table, **options):
    # FlashAttention 3 plans its work from the lengths beforehand. Here the plan is the lengths.
    plan = options["scheduler_metadata"]
    assert options["causal"] and (plan is None or plan.equal(seqused_k))
    rule = options["softmax_scale"], options["window_size"][0]
    _attend(q, k, v, out, cu_seqlens_q, seqused_k, max_seqlen_k, block_table, *rule)


@kernel
def _trtllm(query, kv_cache, out, block_tables, seq_lens, bmm1_scale, window_left, **options):
    k, v = (half.transpose(1, 2) for half in kv_cache)
    bounds = options["cum_seq_lens_q"]
    bounds = torch.arange(len(seq_lens) + 1) if bounds is None else bounds
    longest = options.get("max_kv_len") or options["max_seq_len"]
    _attend(query, k, v, out, bounds, seq_lens, longest, block_tables, bmm1_scale, window_left)


@functools.cache
def install():
    """FlashAttention 3, as on an H100."""
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends import fa_utils, flash_attn, triton_attn

    triton_attn.MIN_LAUNCH_GRID_SIZE_2D = 0  # the split decode kernel is too slow to interpret
    fa_utils.get_flash_attn_version = flash_attn.get_flash_attn_version = lambda *a, **k: 3
    flash_attn.FlashAttentionMetadataBuilder._cudagraph_support = AttentionCGSupport.ALWAYS
    flash_attn.flash_attn_supports_sinks = lambda: False
    flash_attn.get_scheduler_metadata = lambda cache_seqlens, **options: cache_seqlens.clone()
    flash_attn.flash_attn_varlen_func = _flash_attention
    flash_attn.reshape_and_cache_flash = write_cache


@functools.cache
def install_flashinfer():
    """With TensorRT-LLM's kernels, as on a B200."""
    from vllm.v1.attention.backends import flashinfer

    flashinfer.trtllm_batch_decode_with_kv_cache = _trtllm
    flashinfer.trtllm_batch_context_with_kv_cache = _trtllm
    torch.ops._C_cache_ops.reshape_and_cache_flash = write_cache
    for question in ("can_use", "use", "supports"):
        setattr(flashinfer, f"{question}_trtllm_attention", lambda *a, **k: True)
    flashinfer._get_multi_ctas_kv_counter_buffer = lambda *args: None
    flashinfer._get_trtllm_workspace_buffer = lambda: torch.zeros(1)
    flashinfer._use_fa2_native_decode = lambda: False
    flashinfer.get_device_sm_count = lambda device: 148
    layouts = (flashinfer.KVCacheLayout.LBHNC,)
    flashinfer.FlashInferBackend.supported_kv_cache_layouts = lambda: layouts
    builder, decoder = flashinfer.FlashInferMetadataBuilder, flashinfer.FlashInferDecodeKernel
    builder._get_workspace_buffer = lambda self: None
    builder._get_flashinfer_trtllm_api_decode_kernel = lambda *args: decoder.TRTLLM_GEN
