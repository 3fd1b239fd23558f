"""Sizes in bytes, and how they are written."""

MIB = 1 << 20
GIB = 1 << 30


def gib(size: float) -> str:
    if size < GIB / 10:
        return f"{size / MIB:.0f} MiB"
    return f"{size / GIB:.1f} GiB" if size < 10 * GIB else f"{size / GIB:.0f} GiB"
