"""Bytes, flops and seconds as people read and write them."""

from __future__ import annotations

import re


def format_bytes(count: int) -> str:
    """`512 B`, `1.5 KiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}" if power else f"{count} B"


def parse_size(text: str) -> int:
    """The bytes in `512`, `64KiB` or `1.5GB`, rounded down. Raises ValueError for anything else."""
    found = re.fullmatch(r"(?ai)\s*(\d+)(?:\.(\d+))?\s*(?:([kmgtp])(i?)b|b?)\s*", text)
    if found is None:
        raise ValueError(text)
    digits, decimals, prefix, binary = found.groups("")
    unit: int = (1024 if binary else 1000) ** " KMGTP".index(prefix.upper())
    return int(int(digits + decimals) * unit // 10 ** len(decimals))


def format_flops(count: int) -> str:
    """`512 flops`, `1.5 Gflops`."""
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.1f} {' kMGTPE'[power]}flops" if power else f"{count} flops"


def format_seconds(time: float) -> str:
    """`12.3 s`, `450 us`."""
    units = (("s", 1), ("ms", 1e-3), ("us", 1e-6))
    unit, scale = next((entry for entry in units if time >= entry[1] or not time), ("ns", 1e-9))
    amount = time / scale
    return f"{amount:.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"
