"""Flash attention over a prefix tree, in Triton."""

import triton
import triton.language as tl


@triton.jit
def tree_attention_kernel(
    q, k, v, out, fresh, slots, ends, positions, block_ends, queries, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One head of BLOCK queries. `block_ends` holds the largest of `ends` in each BLOCK of keys."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tokens = tl.load(fresh + tl.minimum(rows, queries - 1))
    first, last = tl.min(tokens), tl.max(tokens)
    oldest = tl.load(positions + tokens) - window
    at = (rows[:, None] * HEADS + head) * DIM + dims
    inside = (rows < queries)[:, None] & (dims < DIM)
    query = tl.load(q + at, inside, 0.0)

    top = tl.full((BLOCK,), -1e30, tl.float32)
    weight = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, PADDED_DIM), tl.float32)
    for start in range(0, last + 1, BLOCK):
        if tl.load(block_ends + start // BLOCK) > first:  # else no key here is an ancestor of any query
            keys = start + tl.arange(0, BLOCK)
            known = keys <= last
            slot = tl.load(slots + keys, known, 0).to(tl.int64)
            source = (slot[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM + dims
            key = tl.load(k + source, known[:, None] & (dims < DIM), 0.0)
            value = tl.load(v + source, known[:, None] & (dims < DIM), 0.0)
            visible = (keys[None, :] <= tokens[:, None]) & (tokens[:, None] < tl.load(ends + keys, known, 0)[None, :])
            visible &= tl.load(positions + keys, known, 0)[None, :] > oldest[:, None]
            scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            decay = tl.exp(top - new_top)
            shares = tl.exp(scores - new_top[:, None])
            weight = weight * decay + tl.sum(shares, 1)
            total = tl.dot(shares.to(value.dtype), value, total * decay[:, None])
            top = new_top
    tl.store(out + at, (total / weight[:, None]).to(out.dtype.element_ty), inside)
