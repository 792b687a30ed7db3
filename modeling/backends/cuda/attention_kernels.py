"""Flash attention over a prefix tree: forward, backward, and for one new token of each reply.

Keys and values are read where they lie, by slot. A token sees place j if j <= its own place < ends[j].
"""

import triton
import triton.language as tl


@triton.jit
def _heads(rows, head, COUNT: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr):
    """Returns the offsets of one head in `rows` of a tensor [rows, COUNT, DIM], and which exist. Row -1 does not."""
    dims = tl.arange(0, WIDE)[None, :]
    return (rows.to(tl.int64) * COUNT + head)[:, None] * DIM + dims, (rows >= 0)[:, None] & (dims < DIM)


@triton.jit
def _queries(start, fresh, positions, queries, window, BLOCK: tl.constexpr):
    """Returns the rows of a block of queries, their places, and the newest position that has left their window."""
    rows = start + tl.arange(0, BLOCK)
    places = tl.load(fresh + tl.minimum(rows, queries - 1))
    return tl.where(rows < queries, rows, -1), places, tl.load(positions + places) - window


@triton.jit
def _visible(keys, known, places, expired, ends, positions):
    visible = (keys[None, :] <= places[:, None]) & (places[:, None] < tl.load(ends + keys, known, 0)[None, :])
    return visible & (tl.load(positions + keys, known, 0)[None, :] > expired[:, None])


@triton.jit
def _dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _accumulate(scores, value, top, weight, total):
    """Takes one more block of keys into a running softmax."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    decay, shares = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
    total = tl.dot(shares.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
    return new_top, weight * decay + tl.sum(shares, 1), total


@triton.jit(do_not_specialize=["queries", "window"])
def tree_kernel(
    q, k, v, out, log_sums, fresh, slots, ends, positions, starts, blocks, queries, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one head of a block of queries. `starts` cuts `blocks` into the key blocks that each may see."""
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    rows, places, expired = _queries(block * BLOCK, fresh, positions, queries, window, BLOCK)
    at, inside = _heads(rows, head, HEADS, DIM, WIDE)
    query, last = tl.load(q + at, inside, 0.0), tl.max(places)
    top, weight = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, WIDE), tl.float32)
    for index in range(tl.load(starts + block), tl.load(starts + block + 1)):
        keys = tl.load(blocks + index) * BLOCK + tl.arange(0, BLOCK)
        source, there = _heads(tl.load(slots + keys, keys <= last, -1), kv_head, KV_HEADS, DIM, WIDE)
        scores = _dot(query, tl.trans(tl.load(k + source, there, 0.0))) * scale
        scores = tl.where(_visible(keys, keys <= last, places, expired, ends, positions), scores, -float("inf"))
        top, weight, total = _accumulate(scores, tl.load(v + source, there, 0.0), top, weight, total)
    tl.store(out + at, (total / weight[:, None]).to(out.dtype.element_ty), inside)
    if log_sums is not None:
        tl.store(log_sums + rows * HEADS + head, top + tl.log(weight), rows >= 0)


@triton.jit
def _score_gradients(query, key, value, upstream, visible, log_sum, delta, scale):
    """Returns the softmax's shares again, and the gradient of the unscaled scores."""
    scores = _dot(query, tl.trans(key)) * scale - log_sum[:, None]
    shares = tl.exp(tl.where(visible, scores, -float("inf")))
    return shares, shares * (_dot(upstream, tl.trans(value)) - delta[:, None]) * scale


@triton.jit(do_not_specialize=["queries", "window"])
def query_gradient_kernel(
    q, k, v, out, d_out, d_q, log_sums, deltas, fresh, slots, ends, positions, starts, blocks, queries, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes the queries' gradients.

    It also writes `deltas`, each query's sum of out * d_out, for the next kernel.
    """
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    rows, places, expired = _queries(block * BLOCK, fresh, positions, queries, window, BLOCK)
    at, inside = _heads(rows, head, HEADS, DIM, WIDE)
    query, upstream, last = tl.load(q + at, inside, 0.0), tl.load(d_out + at, inside, 0.0), tl.max(places)
    delta = tl.sum(tl.load(out + at, inside, 0.0).to(tl.float32) * upstream.to(tl.float32), 1)
    tl.store(deltas + rows * HEADS + head, delta, rows >= 0)
    log_sum = tl.load(log_sums + rows * HEADS + head, rows >= 0, 0.0)
    total = tl.zeros((BLOCK, WIDE), tl.float32)
    for index in range(tl.load(starts + block), tl.load(starts + block + 1)):
        keys = tl.load(blocks + index) * BLOCK + tl.arange(0, BLOCK)
        source, there = _heads(tl.load(slots + keys, keys <= last, -1), kv_head, KV_HEADS, DIM, WIDE)
        key, value = tl.load(k + source, there, 0.0), tl.load(v + source, there, 0.0)
        visible = _visible(keys, keys <= last, places, expired, ends, positions)
        total += _dot(_score_gradients(query, key, value, upstream, visible, log_sum, delta, scale)[1], key)
    tl.store(d_q + at, total.to(d_q.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["queries", "size", "window"])
def key_gradient_kernel(
    q, k, v, d_out, d_k, d_v, log_sums, deltas, fresh, slots, ends, positions, spans, queries, size, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one head of a block of keys. Its descendants are one run of queries, which `spans` holds."""
    block, kv_head = tl.program_id(0), tl.program_id(1)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    source, there = _heads(tl.load(slots + keys, keys < size, -1), kv_head, KV_HEADS, DIM, WIDE)
    key, value = tl.load(k + source, there, 0.0), tl.load(v + source, there, 0.0)
    key_total, value_total = tl.zeros((BLOCK, WIDE), tl.float32), tl.zeros((BLOCK, WIDE), tl.float32)
    for start in range(tl.load(spans + 2 * block), tl.load(spans + 2 * block + 1), BLOCK):
        rows, places, expired = _queries(start, fresh, positions, queries, window, BLOCK)
        visible = _visible(keys, keys < size, places, expired, ends, positions) & (rows >= 0)[:, None]
        for head in range(kv_head * (HEADS // KV_HEADS), (kv_head + 1) * (HEADS // KV_HEADS)):
            at, inside = _heads(rows, head, HEADS, DIM, WIDE)
            query, upstream = tl.load(q + at, inside, 0.0), tl.load(d_out + at, inside, 0.0)
            log_sum = tl.load(log_sums + rows * HEADS + head, rows >= 0, 0.0)
            delta = tl.load(deltas + rows * HEADS + head, rows >= 0, 0.0)
            shares, d_scores = _score_gradients(query, key, value, upstream, visible, log_sum, delta, scale)
            value_total += _dot(tl.trans(shares), upstream)
            key_total += _dot(tl.trans(d_scores), query)
    tl.store(d_k + source, key_total.to(d_k.dtype.element_ty), there)
    tl.store(d_v + source, value_total.to(d_v.dtype.element_ty), there)


@triton.jit(do_not_specialize=["window"])
def decode_kernel(
    q, k, v, parts, log_sums, table, positions, prompt_starts, prompt_lengths, reply_starts, window, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Attends to one part of one reply's path. The query heads of a key head are rows, so each key is read once."""
    reply, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length, prompt_length = tl.load(positions + reply) + 1, tl.load(prompt_lengths + reply)
    in_prompt, in_reply = tl.load(prompt_starts + reply), tl.load(reply_starts + reply) - prompt_length
    oldest = tl.maximum(length - window, 0)
    span = tl.cdiv(length - oldest, tl.num_programs(2) * BLOCK) * BLOCK
    row = tl.arange(0, ROWS)
    head = tl.where(row < HEADS // KV_HEADS, reply * HEADS + kv_head * (HEADS // KV_HEADS) + row, -1)
    at, inside = _heads(head, 0, 1, DIM, WIDE)
    query = tl.load(q + at, inside, 0.0)
    top, weight = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDE), tl.float32)
    for start in range(oldest + part * span, tl.minimum(length, oldest + (part + 1) * span), BLOCK):
        position = start + tl.arange(0, BLOCK)
        place = position + tl.where(position < prompt_length, in_prompt, in_reply)
        source, there = _heads(tl.load(table + place, position < length, -1), kv_head, KV_HEADS, DIM, WIDE)
        scores = _dot(query, tl.trans(tl.load(k + source, there, 0.0))) * scale
        scores = tl.where((position < length)[None, :], scores, -float("inf"))
        top, weight, total = _accumulate(scores, tl.load(v + source, there, 0.0), top, weight, total)
    weight = tl.maximum(weight, 1e-30)  # a part may be empty
    at, inside = _heads(tl.where(head >= 0, head * tl.num_programs(2) + part, -1), 0, 1, DIM, WIDE)
    tl.store(parts + at, total / weight[:, None], inside)
    tl.store(log_sums + head * tl.num_programs(2) + part, top + tl.log(weight), head >= 0)


@triton.jit(do_not_specialize=["count"])
def join_kernel(parts, log_sums, out, count, DIM: tl.constexpr, WIDE: tl.constexpr, MOST: tl.constexpr):
    """Joins the `count` parts of one head of one reply."""
    head, part, dims = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, WIDE)
    log_sum = tl.load(log_sums + head * count + part, part < count, -float("inf"))
    weight = tl.exp(log_sum - tl.max(log_sum))
    at, inside = _heads(tl.where(part < count, head * count + part, -1), 0, 1, DIM, WIDE)
    total = tl.sum(tl.load(parts + at, inside, 0.0) * weight[:, None], 0) / tl.sum(weight)
    tl.store(out + head * DIM + dims, total.to(out.dtype.element_ty), dims < DIM)
