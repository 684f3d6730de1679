"""The Triton kernels of paged attention, for decoding and for prefill. Importing this needs Triton.

One program takes a block of a tile's (token, head) pairs that share a key head, so grouped queries read their
keys once. It walks one split of their keys with an online softmax. Splits let a few long sequences fill a
GPU, and a second kernel merges them by log-sum-exp, in a fixed order.

The grid depends only on shapes, and lengths are read on the device, so a CUDA graph can replay the launch.
Tiles vary fastest in it: a group's rollouts then read their shared prompt together, from the L2 cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_DECODE_PROGRAMS = 4096  # many times an H100's 132 multiprocessors, so that uneven lengths even out
_PREFILL_ROWS = 32768  # of partial results, for all key heads and splits together
_MOST_SPLITS = 64
_LEAST_KEYS = 128  # in a split
_NO_WINDOW = 1 << 30


@triton.jit(do_not_specialize=["table_width", "window"])
def _attend(  # type: ignore[no-untyped-def]
    query, cache, table, lanes, positions, starts, partial, totals, table_width, window, scale, softcap,
    GROUPS: tl.constexpr, REPEAT: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, BLOCKS: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr, LEAST_KEYS: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    tile, first_pair = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * M
    group, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    start = tl.load(starts + tile).to(tl.int32)
    pair_count = (tl.load(starts + tile + 1).to(tl.int32) - start) * REPEAT
    if first_pair < pair_count:
        pairs = first_pair + tl.arange(0, M)
        live = pairs < pair_count
        heads = (start + pairs // REPEAT) * (GROUPS * REPEAT) + group * REPEAT + pairs % REPEAT
        first_position = tl.load(positions + start).to(tl.int32)
        own = first_position + pairs // REPEAT

        begin = tl.maximum(first_position + first_pair // REPEAT - window + 1, 0)
        end = first_position + (tl.minimum(first_pair + M, pair_count) - 1) // REPEAT + 1
        span = tl.maximum(tl.cdiv(end - begin, splits * N) * N, LEAST_KEYS)
        low = begin + split * span
        high = tl.minimum(low + span, end)

        k_dims, v_dims = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
        q = tl.load(query + heads[:, None] * KEY + k_dims, live[:, None] & (k_dims < KEY), 0.0)
        path = table + tl.load(lanes + start) * table_width
        peak = tl.full([M], -1e30, tl.float32)  # finite, so that a row that sees nothing yet is not NaN
        mass = tl.zeros([M], tl.float32)
        output = tl.zeros([M, VALUE_BLOCK], tl.float32)
        for at in range(low, high, N):
            keys = at + tl.arange(0, N)
            present = keys < high
            slots = tl.load(path + keys, present, 0).to(tl.int64)
            entries = cache + ((slots * GROUPS + group) * (KEY + VALUE))[:, None]
            k = tl.load(entries + k_dims, present[:, None] & (k_dims < KEY), 0.0)
            v = tl.load(entries + KEY + v_dims, present[:, None] & (v_dims < VALUE), 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
            behind = own[:, None] - keys[None, :]
            scores = tl.where(present[None, :] & (behind >= 0) & (behind < window), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            mass = mass * kept + tl.sum(weights, 1)
            output = tl.dot(weights.to(v.dtype), v, output * kept[:, None], input_precision="ieee")
            peak = new_peak

        places, empty = heads * splits + split, mass == 0
        mass = tl.where(empty, 1.0, mass)
        tl.store(totals + places, tl.where(empty, -float("inf"), peak + tl.log(mass)), live)
        written = (live & (empty == 0))[:, None] & (v_dims < VALUE)
        tl.store(partial + places[:, None] * VALUE + v_dims, output / mass[:, None], written)


@triton.jit
def _merge(  # type: ignore[no-untyped-def]
    partial, totals, sinks, output,
    HEADS: tl.constexpr, VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    SINKS: tl.constexpr,
):  # fmt: skip
    head, dims = tl.program_id(0), tl.arange(0, VALUE_BLOCK)
    places = head * SPLITS + tl.arange(0, SPLITS)
    total = tl.load(totals + places)
    peak = tl.max(total, 0)
    weights = tl.exp(total - peak)
    mass = tl.sum(weights, 0)
    if SINKS:
        mass += tl.exp(tl.load(sinks + head % HEADS).to(tl.float32) - peak)
    written = (total > -float("inf"))[:, None] & (dims < VALUE)[None, :]
    parts = tl.load(partial + places[:, None] * VALUE + dims[None, :], written, 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / mass
    tl.store(output + head * VALUE + dims, merged.to(output.dtype.element_ty), dims < VALUE)


def triton_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    lanes: Tensor,
    positions: Tensor,
    starts: Tensor,
    longest: int,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`paged_attention.plain_attention`, in two launches. All but `query` must be contiguous."""
    (rows, heads, key), groups = query.shape, cache.shape[1]
    value, repeat = cache.shape[2] - key, heads // groups
    key_block, value_block = (max(16, triton.next_power_of_2(size)) for size in (key, value))
    # Blocks of keys of at most 16 KB fit the shared memory of any GPU since Ampere.
    keys = max(16, min(64, 16384 // (max(key_block, value_block) * cache.element_size())))
    pairs = 16 if longest == 1 else keys
    blocks = triton.cdiv(longest * repeat, pairs)
    wanted = (_DECODE_PROGRAMS if longest == 1 else _PREFILL_ROWS) // (rows * groups)
    splits = min(_MOST_SPLITS, 1 << max(0, wanted.bit_length() - 1))

    partial = query.new_empty(rows, heads, splits, value, dtype=torch.float32)
    totals = query.new_empty(rows, heads, splits, dtype=torch.float32)
    output = query.new_empty(rows, heads, value)
    sizes: dict[str, Any] = {"VALUE": value, "VALUE_BLOCK": value_block}
    with torch.cuda.device(query.device if query.is_cuda else -1):  # Triton launches on the current device
        _attend[(len(starts) - 1) * blocks, groups, splits](
            query.contiguous(), cache, table, lanes, positions, starts, partial, totals,
            table.stride(0), window or _NO_WINDOW, float(scale), float(softcap or 1),
            GROUPS=groups, REPEAT=repeat, KEY=key, KEY_BLOCK=key_block, BLOCKS=blocks, M=pairs, N=keys,
            LEAST_KEYS=_LEAST_KEYS, CAPPED=bool(softcap), num_warps=4, num_stages=3, **sizes,
        )  # fmt: skip
        _merge[(rows * heads,)](
            partial, totals, totals if sinks is None else sinks, output,
            HEADS=heads, SPLITS=splits, SINKS=sinks is not None, num_warps=4 if splits > 4 else 1, **sizes,
        )  # fmt: skip
    return output
