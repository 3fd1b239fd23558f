"""Sizes in bytes, and how they are written."""

from math import ceil, floor

MIB = 1 << 20
GIB = 1 << 30


def gib_apart(needed: float, present: float) -> tuple[str, str]:
    """Two sizes, written precisely enough for the first to look larger if it is."""
    if needed <= present or gib(needed) != gib(present):
        return gib(needed), gib(present)
    return f"{ceil(10 * needed / GIB) / 10:.1f} GiB", f"{floor(10 * present / GIB) / 10:.1f} GiB"


def gib(size: float) -> str:
    if size < GIB / 10:
        return f"{size / MIB:.0f} MiB"
    return f"{size / GIB:.1f} GiB" if size < 10 * GIB else f"{size / GIB:.0f} GiB"
