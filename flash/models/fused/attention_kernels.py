"""Triton kernels for causal attention over a packed row, in which sequences share their prompts.

`spans` has four rows with a value for each token: where its own stretch starts, where the earlier
prompt that it sees starts and ends, and its reach. A token is seen from its place up to its reach.
Tensors are [tokens, heads, SIZE], or [heads, tokens]. `scale` is for exponents in base 2.
"""

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _heads(
    values: tl.tensor, rows: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return values + (rows[:, None] * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _sight(
    spans: tl.tensor, rows: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """How many steps a tile of queries takes, and what `_step` needs. Only the first query's prompt
    and stretch can begin before the tile."""
    first, at = tl.program_id(1) * ROWS, spans + tl.minimum(rows, tokens - 1)
    own, prompt = tl.load(spans + first), tl.load(spans + tokens + first)
    prompt_end, end = tl.load(spans + 2 * tokens + first), tl.minimum(first + ROWS, tokens)
    prompt_steps = tl.cdiv(prompt_end - prompt, STEP)
    # In a tile of one stretch, every query sees the keys before this.
    common = tl.where(tl.load(spans + end - 1) == own, first, 0)
    each = rows, tl.load(at), tl.load(at + tokens), tl.load(at + 2 * tokens)
    tile = prompt_steps, prompt, prompt_end, own, end, common
    return prompt_steps + tl.cdiv(end - own, STEP), tile, each


@triton.jit
def _step(
    step: tl.tensor,
    sight: tl.tuple,
    queries: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """A step's scores, keys and values. `key` and `value` point to the head's first."""
    prompt_steps, prompt, prompt_end, own, end, common = sight[1]
    in_prompt = step < prompt_steps
    start = tl.where(in_prompt, prompt, own - prompt_steps * STEP) + step * STEP
    places, end = start + tl.arange(0, STEP), tl.where(in_prompt, prompt_end, end)
    at, inside = _heads(0, places, 0, HEADS, SIZE), places[:, None] < end
    keys, values = tl.load(key + at, inside, 0.0), tl.load(value + at, inside, 0.0)
    scores = tl.dot(queries, tl.trans(keys))
    if start + STEP > tl.minimum(end, common):
        rows, owns, prompts, prompt_ends = sight[2]
        place = tl.where(places < end, places, -1)[None, :]
        sees = (owns[:, None] <= place) & (place <= rows[:, None])
        sees |= (prompts[:, None] <= place) & (place < prompt_ends[:, None])
        scores = tl.where(sees, scores, -float("inf"))
    return scores, keys, values


@triton.jit(do_not_specialize=["tokens"])
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head, first = tl.program_id(0), tl.program_id(1) * ROWS
    rows = first + tl.arange(0, ROWS)
    queries = tl.load(_heads(query, rows, head, HEADS, SIZE), rows[:, None] < tokens, 0.0)
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, SIZE), tl.float32)
    sight, shift = _sight(spans, rows, tokens, ROWS, STEP), head // GROUP * SIZE
    for step in range(sight[0]):
        scores, _keys, values = _step(
            step, sight, queries, key + shift, value + shift, HEADS // GROUP, SIZE, STEP
        )
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, kept = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * kept[:, None])
        peak, total = higher, total * kept + tl.sum(shares, 1)
    tl.store(_heads(out, rows, head, HEADS, SIZE), mixed / total[:, None], rows[:, None] < tokens)
    tl.store(log_totals + head * tokens + rows, peak + tl.log2(total), rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def attend_query_slope(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    slope: tl.tensor,
    means: tl.tensor,
    query_slope: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also fills `means`, with each query's mean of its shares' slopes."""
    head, first = tl.program_id(0), tl.program_id(1) * ROWS
    rows = first + tl.arange(0, ROWS)
    own, is_token = _heads(0, rows, head, HEADS, SIZE), rows[:, None] < tokens
    queries, slopes = tl.load(query + own, is_token, 0.0), tl.load(slope + own, is_token, 0.0)
    mean = tl.sum(slopes.to(tl.float32) * tl.load(out + own, is_token, 0.0).to(tl.float32), 1)
    tl.store(means + head * tokens + rows, mean, rows < tokens)
    log_total = tl.load(log_totals + head * tokens + rows, rows < tokens, 0.0)
    result = tl.zeros((ROWS, SIZE), tl.float32)
    sight, shift = _sight(spans, rows, tokens, ROWS, STEP), head // GROUP * SIZE
    for step in range(sight[0]):
        scores, keys, values = _step(
            step, sight, queries, key + shift, value + shift, HEADS // GROUP, SIZE, STEP
        )
        shares = tl.exp2(scores * scale - log_total[:, None])
        score_slopes = shares * (tl.dot(slopes, tl.trans(values)) - mean[:, None])
        result = tl.dot(score_slopes.to(keys.dtype), keys, result)
    tl.store(query_slope + own, result * (scale * LN_2), is_token)


@triton.jit(do_not_specialize=["tokens"])
def attend_key_slopes(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    log_totals: tl.tensor,
    slope: tl.tensor,
    means: tl.tensor,
    key_slope: tl.tensor,
    value_slope: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The slopes are for each query head. A prompt's tile has its whole group to go through, and
    would hold up the rest if it took several heads."""
    head, first = tl.program_id(0), tl.program_id(1) * ROWS
    places = first + tl.arange(0, ROWS)
    at, inside = _heads(0, places, head // GROUP, HEADS // GROUP, SIZE), places[:, None] < tokens
    keys, values = tl.load(key + at, inside, 0.0), tl.load(value + at, inside, 0.0)
    reach = tl.load(spans + 3 * tokens + places, places < tokens, 0)
    of_keys, of_values = tl.zeros((ROWS, SIZE), tl.float32), tl.zeros((ROWS, SIZE), tl.float32)
    least_reach = tl.min(reach)
    for start in range(first, tl.max(reach), STEP):
        rows = start + tl.arange(0, STEP)
        own, is_token = _heads(0, rows, head, HEADS, SIZE), rows[:, None] < tokens
        queries, slopes = tl.load(query + own, is_token, 0.0), tl.load(slope + own, is_token, 0.0)
        log_total = tl.load(log_totals + head * tokens + rows, rows < tokens, 0.0)
        mean = tl.load(means + head * tokens + rows, rows < tokens, 0.0)
        scores = tl.dot(keys, tl.trans(queries))
        if (start < first + ROWS) | (start + STEP > least_reach):
            sees = (places[:, None] <= rows[None, :]) & (rows[None, :] < reach[:, None])
            scores = tl.where(sees, scores, -float("inf"))
        shares = tl.exp2(scores * scale - log_total[None, :])
        of_values = tl.dot(shares.to(slopes.dtype), slopes, of_values)
        score_slopes = shares * (tl.dot(values, tl.trans(slopes)) - mean[None, :])
        of_keys = tl.dot(score_slopes.to(queries.dtype), queries, of_keys)
    at = _heads(0, places, head, HEADS, SIZE)
    tl.store(key_slope + at, of_keys * (scale * LN_2), inside)
    tl.store(value_slope + at, of_values, inside)
