"""How far the decoding kernels are from plain torch, on any device."""

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from flash.engines.vllm.decoding import operations
from flash.models.merge_kernel import merged

PAGE, EPSILON = 16, 1e-6


def drawer(device):
    random = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=random, device=device).bfloat16()


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def attention_error(lengths, heads, group, size, has_norms, device):
    """A length counts the new token. A row of length 0 only fills up the batch."""
    draw, width = drawer(device), -(-max(lengths) // PAGE)
    cache = draw(len(lengths) * width, 2, PAGE, heads, size)
    joined, angles = draw(len(lengths), (group + 2) * heads * size), draw(max(lengths), size // 2)
    angles = torch.cat([angles.cos(), angles.sin()], 1)
    gains = (draw(size), draw(size), EPSILON) if has_norms else None
    tables = draw(len(cache)).argsort().view(-1, width).int()
    ends = torch.tensor(lengths, device=device)
    positions = (ends - 1).clamp(0)
    slots = tables.gather(1, positions[:, None] // PAGE)[:, 0] * PAGE + positions % PAGE

    query, key, value = (
        joined.float().unflatten(1, (-1, size)).split([group * heads, heads, heads], 1)
    )
    cos, sin = angles[positions, None].float().chunk(2, -1)
    turned = []
    for index, part in enumerate((query, key)):
        normed = rms_norm(part, (size,), gains[index].float(), EPSILON) if gains else part
        first, second = normed.chunk(2, -1)
        turned.append(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
    written, expected = cache.float(), torch.zeros_like(query)
    for row in ends.nonzero()[:, 0].tolist():
        written[slots[row] // PAGE, :, slots[row] % PAGE] = torch.stack(
            [turned[1][row], value[row]]
        )
        seen = written[tables[row]].permute(1, 3, 0, 2, 4).flatten(2, 3)[:, :, : lengths[row]]
        expected[row] = scaled_dot_product_attention(
            turned[0][row, :, None], *seen, enable_gqa=True
        )[:, 0]

    paged = operations.Paged(cache, slots.where(ends > 0, -1), tables, ends.int())
    found = operations.attention(joined, gains, angles, positions, paged, size**-0.5)
    rows = zip(found[ends > 0], expected.flatten(1)[ends > 0], strict=True)
    assert not found[ends == 0].any() and (cache - written).abs().max() < 0.2
    return max(error(*row) for row in rows)


def product_errors(tokens, outputs, width, device):
    draw = drawer(device)
    inputs, weight = draw(tokens, width), draw(outputs, width) / width**0.5
    residual, gain = draw(tokens, outputs), draw(outputs)
    exact = inputs.float() @ weight.float().T
    (gates, values), total = exact.chunk(2, 1), exact + residual

    parts = operations.partial_products(inputs, weight)
    normed = operations.add_and_norm(parts, residual, gain, EPSILON)
    return [
        error(operations.product(inputs, weight), exact),
        error(operations.product(inputs, weight, is_gated=True), silu(gates) * values),
        error(residual, total),
        error(normed, rms_norm(total, (outputs,), gain.float(), EPSILON)),
    ]


def merge_figures(outputs, width, rank, device):
    """Whether an adapter of zeros changes nothing, and what is kept of one that is far under a step
    of bfloat16."""
    draw = drawer(device)
    weight, up, down = draw(outputs, width), draw(outputs, rank).float(), draw(rank, width).float()
    scale = 1e-3 / rank**0.5
    change, found = scale * up @ down, merged(weight, up, down, scale, 1).float() - weight
    unchanged = torch.equal(merged(weight, 0 * up, down, scale, 2), weight)
    return unchanged, float((found * change).sum() / change.square().sum())
