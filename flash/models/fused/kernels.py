"""Triton kernels. Each reads and writes its tensors once, and computes in fp32."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    slope: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
    OFFSET: tl.constexpr = 0,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    unit = values * inverse
    if BACKWARD:
        incoming = tl.load(slope + at, inside, 0.0).to(tl.float32) * gain
        result = inverse * (incoming - unit * (tl.sum(incoming * unit, 1)[:, None] / WIDTH))
    else:
        result = unit * gain
    tl.store(out + at, result, inside)


@triton.jit(do_not_specialize=["rows", "angles"])
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    angles: tl.tensor,
    heads: tl.tensor,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < HALF)
    at = row.to(tl.int64) * (2 * HALF) + column
    angle = (row // heads % angles) * (2 * HALF) + column
    first = tl.load(x + at, inside).to(tl.float32)
    second = tl.load(x + at + HALF, inside).to(tl.float32)
    first_sin = tl.load(sin + angle, inside).to(tl.float32)
    second_sin = tl.load(sin + angle + HALF, inside).to(tl.float32)
    if BACKWARD:
        first_sin, second_sin = -second_sin, -first_sin
    first_cos = tl.load(cos + angle, inside).to(tl.float32)
    second_cos = tl.load(cos + angle + HALF, inside).to(tl.float32)
    tl.store(out + at, first * first_cos - second * first_sin, inside)
    tl.store(out + at + HALF, second * second_cos + first * second_sin, inside)


@triton.jit
def gate(
    gates: tl.tensor, values: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    opening = tl.load(gates + at, at < size).to(tl.float32)
    value = tl.load(values + at, at < size).to(tl.float32)
    tl.store(out + at, opening * tl.sigmoid(opening) * value, at < size)


@triton.jit
def gate_backward(
    gates: tl.tensor,
    values: tl.tensor,
    slope: tl.tensor,
    gate_slope: tl.tensor,
    value_slope: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    opening = tl.load(gates + at, at < size).to(tl.float32)
    value = tl.load(values + at, at < size).to(tl.float32)
    sigmoid = tl.sigmoid(opening)
    incoming = tl.load(slope + at, at < size).to(tl.float32) * sigmoid
    tl.store(gate_slope + at, incoming * value * (1 + opening * (1 - sigmoid)), at < size)
    tl.store(value_slope + at, incoming * opening, at < size)


@triton.jit
def _log_total(
    logits: tl.tensor, coldness: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    peak, total = -1e30, 0.0
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + column, column < VOCABULARY, -float("inf")) * coldness
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    return peak + tl.log(total)


@triton.jit(do_not_specialize_on_alignment=["targets"])
def choose_token(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    raw_logprobs: tl.tensor,
    slopes: tl.tensor,
    coldness: tl.tensor,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_SCALED: tl.constexpr,
    WANTS_SLOPES: tl.constexpr,
) -> None:
    """One row's log-probability of its target, and that value's slope in each logit."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    chosen = tl.load(logits + target)
    log_total = _log_total(logits, coldness, VOCABULARY, BLOCK)
    tl.store(logprobs + row, chosen * coldness - log_total)
    if IS_SCALED:
        tl.store(raw_logprobs + row, chosen - _log_total(logits, 1.0, VOCABULARY, BLOCK))
    else:
        tl.store(raw_logprobs + row, chosen - log_total)
    if WANTS_SLOPES:
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            values = tl.load(logits + column, column < VOCABULARY, -float("inf")) * coldness
            slope = tl.where(column == target, 1.0, 0.0) - tl.exp(values - log_total)
            tl.store(slopes + row * WIDTH + column, slope * coldness, column < WIDTH)
