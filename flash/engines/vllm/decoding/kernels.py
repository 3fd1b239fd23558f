"""Triton kernels for a batch of single tokens. Each computes in fp32.

With `CHAINED`, a kernel starts while the one before it still runs, and waits before it reads.
"""

import triton
import triton.language as tl


@triton.jit
def _await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    IS_GATED: tl.constexpr,
    PREFETCHED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes `ROWS` of the weight, and its split's share of their columns. If gated, it
    takes each gate's row with its value's, and gives silu(gate) * value."""
    row, split = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    if IS_GATED:
        row = row // 2 + row % 2 * outputs
    token, column = tl.arange(0, TOKENS), split * COLUMNS + tl.arange(0, COLUMNS)
    weight += row[:, None] * width
    if CHAINED:
        # Weights do not depend on the kernel before. One address stands for 64 values.
        line = tl.arange(0, PREFETCHED * COLUMNS // 64)[None, :] * 64
        ahead = (line // COLUMNS * SPLITS + split) * COLUMNS + line % COLUMNS
        first = weight + tl.minimum(ahead, width - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [first], tl.int32, False, 1)
    _await_inputs(CHAINED)
    weight += column[None, :]
    inputs += token[None, :] * width + column[:, None]
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for _ in range(split * COLUMNS, width, SPLITS * COLUMNS):
        total = tl.dot(tl.load(weight), tl.load(inputs, token[None, :] < tokens, 0.0), total)
        weight += SPLITS * COLUMNS
        inputs += SPLITS * COLUMNS
    out += (split * tokens + token[:, None]) * outputs
    if IS_GATED:
        gate, value = tl.split(tl.reshape(tl.trans(total), (TOKENS, ROWS // 2, 2)))
        place = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(out + place[None, :], gate * tl.sigmoid(gate) * value, token[:, None] < tokens)
    else:
        tl.store(out + row[None, :], tl.trans(total), token[:, None] < tokens)


@triton.jit
def add_and_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    gains = tl.load(gain + column, inside).to(tl.float32)
    _await_inputs(CHAINED)
    total = tl.load(residual + at, inside, 0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * tl.num_programs(0) * WIDTH + at, inside, 0.0)
    tl.store(residual + at, total, inside)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon) * gains, inside)


@triton.jit
def _rotated(
    heads: tl.tensor,
    gain: tl.tensor,
    angles: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """`heads` point to each one's first value. `angles` are the cosines, and then the sines."""
    column = tl.arange(0, SIZE)[None, :]
    pair, partner = column % (SIZE // 2), (column + SIZE // 2) % SIZE
    own, other = tl.load(heads + column).to(tl.float32), tl.load(heads + partner).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(own * own, 1)[:, None] / SIZE + epsilon)
        own *= inverse * tl.load(gain + column).to(tl.float32)
        other *= inverse * tl.load(gain + partner).to(tl.float32)
    cos, sin = tl.load(angles + pair), tl.load(angles + SIZE // 2 + pair)
    return own * cos.to(tl.float32) + tl.where(column == pair, -other, other) * sin.to(tl.float32)


@triton.jit
def rotate_and_cache(
    joined: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one token's key head, with its value and its `GROUP` of queries."""
    head, token, column = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)[None, :]
    _await_inputs(CHAINED)
    slot, angles = tl.load(slots + token), angles + tl.load(positions + token) * SIZE
    joined += token * (GROUP + 2) * HEADS * SIZE
    member = tl.arange(0, MEMBERS)[:, None]
    place = (head * GROUP + member % GROUP) * SIZE
    query = _rotated(joined + place, query_gain, angles, epsilon, SIZE)
    tl.store(queries + token * GROUP * HEADS * SIZE + place + column, query, member < GROUP)
    joined += (GROUP * HEADS + head) * SIZE
    cache += ((slot // PAGE * 2 * PAGE + slot % PAGE) * HEADS + head) * SIZE + column
    # A row that only fills up a graph's batch has no slot.
    tl.store(cache, _rotated(joined, key_gain, angles, epsilon, SIZE), slot >= 0)
    tl.store(cache + PAGE * HEADS * SIZE, tl.load(joined + HEADS * SIZE + column), slot >= 0)


@triton.jit
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program reads all of one sequence's keys and values for one head. `scale` is in base 2."""
    head, token, column = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)[None, :]
    member = tl.arange(0, MEMBERS)[:, None]
    at = ((token * HEADS + head) * GROUP + member) * SIZE + column
    _await_inputs(CHAINED)
    query, length = tl.load(queries + at, member < GROUP, 0.0), tl.load(lengths + token)
    peak, total = tl.full((MEMBERS,), -1e30, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    mixed = tl.zeros((MEMBERS, SIZE), tl.float32)
    for start in range(0, length, BLOCK):
        place = start + tl.arange(0, BLOCK)
        is_seen = place < length
        page = tl.load(tables + token * table_width + place // PAGE, is_seen, 0).to(tl.int64)
        entry = page * (2 * PAGE * HEADS * SIZE) + (place % PAGE * HEADS + head) * SIZE
        entries = cache + entry[:, None] + column
        key = tl.load(entries, is_seen[:, None], 0.0)
        value = tl.load(entries + PAGE * HEADS * SIZE, is_seen[:, None], 0.0)
        scores = tl.where(is_seen[None, :], tl.dot(query, tl.trans(key)) * scale, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = tl.dot(shares.to(value.dtype), value, mixed * kept[:, None])
        peak, total = higher, total * kept + tl.sum(shares, 1)
    # The total is under 1 only for a row that fills up the batch.
    tl.store(out + at, mixed / tl.maximum(total, 1.0)[:, None], member < GROUP)
