"""Holds what the Triton kernels share: finding a segment, and decoding entries."""

import triton
import triton.language as tl

from vllm_kvevict.cache import formats, kept
from vllm_kvevict.kernels import columns as c

SIZES = [
    "num_heads",
    "kv_heads",
    "num_queries_per_kv",
    "page_size",
    "page_stride",
    "slot_stride",
    "unit_bytes",
    "slot_bytes",
    "layer",
]
kernel = triton.jit(do_not_specialize=SIZES)
"""Compiles once for all these sizes, so the self-check's small pool compiles what the real runs."""


@triton.jit
def this_segment(table, segments, num_heads):
    """Return the program's task, its head in that task, its row of `segments`, and its entries."""
    index = tl.program_id(0).to(tl.int64)
    task = table + index // num_heads * c.TASK_WIDTH
    segment = segments + index * c.SEGMENT_WIDTH
    start = tl.load(segment + c.START)
    length = tl.load(segment + c.LENGTH).to(tl.int32)
    return task, index % num_heads, segment, start, length


@triton.jit
def sum_column(segment, column, first, end):
    """Sum a column of `segments`, from `first` to `end` rows after `segment`."""
    total = tl.zeros([256], tl.int64)
    for at in range(first.to(tl.int32), end.to(tl.int32), 256):
        i = at + tl.arange(0, 256)
        total += tl.load(segment + i * c.SEGMENT_WIDTH + column, i < end, 0)
    return tl.sum(total, 0)


@triton.jit
def row_of(pages, origin, slot, mask, page_size, page_stride, slot_stride):
    page = tl.load(pages + slot // page_size, mask, 0).to(tl.int64)
    return origin + page * page_stride + (slot % page_size).to(tl.int64) * slot_stride


@triton.jit
def side_address(pool, pages, num_pages, head, offset, mask, dtype: tl.constexpr):
    """Return the address of a byte in a head's side slots. `pool` is the kernel's tuple."""
    data, origins, groups, kv_heads, page_size, page_stride, slot_stride, unit_bytes, slot_bytes = (
        pool
    )
    pages += tl.load(groups + head // kv_heads, mask, 0) * num_pages
    origin = tl.load(origins + head, mask, 0)
    row = row_of(pages, origin, offset // slot_bytes, mask, page_size, page_stride, slot_stride)
    address = data.to(tl.pointer_type(tl.int8)) + row * unit_bytes + offset % slot_bytes
    return address.to(tl.pointer_type(dtype))


@triton.jit
def header_address(pool, pages, num_pages, head):
    """Return the address of where a head's listed entries begin, which their count follows."""
    return side_address(pool, pages, num_pages, head, 0 * head, head >= 0, tl.int32)


@triton.jit
def entry_address(pool, pages, num_pages, index, num_listed, mask):
    """Return the addresses of these entries of a request's list. `cache.kept` has the layout."""
    per_head = tl.maximum(num_listed, 1).to(tl.int32)
    index = index.to(tl.int32)
    offset = kept.HEADER_BYTES + index % per_head * kept.ENTRY_BYTES
    return side_address(pool, pages, num_pages, index // per_head, offset, mask, tl.int64)


@triton.jit
def _memory_address(pool, table, task, index, num_listed, num_remembered, mask):
    """Return the addresses of these floats of a request's policy memory."""
    per_head = tl.maximum(num_remembered, 1).to(tl.int32)
    index = index.to(tl.int32)
    first = kept.HEADER_BYTES + num_listed.to(tl.int32) * kept.ENTRY_BYTES
    offset = first + index % per_head * tl.load(task + c.MEMORY_BYTES).to(tl.int32)
    pages = table + tl.load(task + c.METADATA_PAGES)
    num_pages = tl.load(task + c.NUM_METADATA_PAGES)
    return side_address(pool, pages, num_pages, index // per_head, offset, mask, tl.int16)


@triton.jit
def load_memory(pool, table, task, index, mask):
    """Read these floats of the policy's memory, as the last task left it."""
    num_listed = tl.load(task + c.OLD_NUM_LISTED)
    num_remembered = tl.load(task + c.OLD_NUM_REMEMBERED)
    address = _memory_address(pool, table, task, index, num_listed, num_remembered, mask)
    if tl.load(task + c.MEMORY_BYTES) == 2:
        bits = tl.load(address, mask, 0).to(tl.int32) << 16
    else:
        bits = tl.load(address.to(tl.pointer_type(tl.int32)), mask, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def store_memory(pool, table, task, index, floats, mask):
    """Write these floats of the policy's memory, if it has any."""
    num_listed = tl.load(task + c.NEW_NUM_LISTED)
    num_remembered = tl.load(task + c.NEW_NUM_REMEMBERED)
    mask = mask & (num_remembered > 0)
    address = _memory_address(pool, table, task, index, num_listed, num_remembered, mask)
    bits = tl.load(floats, mask, 0).to(tl.int32, bitcast=True)
    if tl.load(task + c.MEMORY_BYTES) == 2:
        # To the nearest even bfloat16, as torch does. Triton's interpreter would round down.
        tl.store(address, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16), mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.int32)), bits, mask)


@triton.jit
def load(entries, mask, d, VALUES: tl.constexpr, HEAD_SIZE: tl.constexpr, CODE: tl.constexpr):
    """Decode channels `d` of the keys, or of the values, of the entries at these addresses.

    A rotated format stays rotated. `EntryFormat.basis` undoes that.
    """
    if CODE == formats.INT4:
        found = _load_nibbles(entries + VALUES * (HEAD_SIZE // 2 + 4), mask, d, HEAD_SIZE)
    else:
        found = _load_elements(entries, mask, d, VALUES, HEAD_SIZE, CODE)
    return found


@triton.jit
def _load_nibbles(entries, mask, d, HEAD_SIZE: tl.constexpr):
    packed = tl.load(entries[:, None] + d // 2, mask[:, None] & (d < HEAD_SIZE), 0).to(tl.int32)
    word = tl.load((entries + HEAD_SIZE // 2).to(tl.pointer_type(tl.int32)), mask, 0)[:, None]
    codes = (packed >> (d % 2 * 4) & 15) - (word & 15)
    return tl.where(d < HEAD_SIZE, codes, 0) * (word & -16).to(tl.float32, bitcast=True)


@triton.jit
def _load_elements(
    entries, mask, d, VALUES: tl.constexpr, HEAD_SIZE: tl.constexpr, CODE: tl.constexpr
):
    entries += VALUES * (HEAD_SIZE + 4 * (CODE >= formats.SCALED))
    found = tl.load(entries[:, None] + d, mask[:, None] & (d < HEAD_SIZE), 0)
    if CODE % formats.SCALED != formats.NATIVE:
        # By way of float16's bits, as Triton has no e4m3 before sm_89.
        sign = (found.to(tl.int32) & 0x80) << 8
        rest = found.to(tl.int32) & 0x7F
        bits = sign | rest << (8 if CODE % formats.SCALED == formats.E5M2 else 7)
        found = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        if CODE % formats.SCALED != formats.E5M2:
            found *= 256 if CODE % formats.SCALED == formats.E4M3 else 128
    if CODE >= formats.SCALED:
        scales = tl.load((entries + HEAD_SIZE).to(tl.pointer_type(tl.float32)), mask, 0)
        found = found.to(tl.float32) * scales[:, None]
    return found


@triton.jit
def times_matrix(
    vectors, matrix, TRANSPOSED: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr
):
    """Multiply vectors by a square matrix that their type holds exactly, or by its transpose."""
    i = tl.arange(0, BLOCK_D)[:, None]
    j = tl.arange(0, BLOCK_D)[None, :]
    places = j * HEAD_SIZE + i if TRANSPOSED else i * HEAD_SIZE + j
    factor = tl.load(matrix + places, (i < HEAD_SIZE) & (j < HEAD_SIZE), 0)
    return tl.dot(vectors, factor.to(vectors.dtype), input_precision="ieee")


@triton.jit
def soft_cap(logits, CAP: tl.constexpr):
    if CAP != 0:
        shrunk = tl.exp(-2 / CAP * tl.abs(logits))
        logits = tl.where(logits < 0, -CAP, CAP) * (1 - shrunk) / (1 + shrunk)
    return logits


@triton.jit
def add_logits(state, logits):
    """Add a block to a running softmax. Return the weights, and the state that lacks its values."""
    peak, total, sums = state
    higher = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp(logits - higher[:, None])
    shrink = tl.exp(peak - higher)
    return weights, higher, total * shrink + tl.sum(weights, 1), sums * shrink[:, None]


@triton.jit
def add_entries(
    state, q, factor, entries, mask,
    HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr, CODE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """Attend to the entries at these addresses too. `state` is (peak, total, sums)."""
    d = tl.arange(0, BLOCK_D)[None, :]
    keys = load(entries, mask, d, 0, HEAD_SIZE, CODE).to(q.dtype)
    logits = soft_cap(tl.dot(q, tl.trans(keys), input_precision="ieee") * factor, CAP)
    weights, peak, total, sums = add_logits(state, tl.where(mask[None, :], logits, float("-inf")))
    values = load(entries, mask, d, 1, HEAD_SIZE, CODE).to(q.dtype)
    return peak, total, sums + tl.dot(weights.to(q.dtype), values, input_precision="ieee")
