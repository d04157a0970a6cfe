"""Bytes, flops and seconds as people read and write them."""

from __future__ import annotations

import re

_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_DECIMAL = r"\d{1,30}(?:\.\d{1,30})?|\.\d{1,30}"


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
    unit = next((unit for unit, scale in _SECONDS.items() if time >= scale or not time), "ns")
    amount = time / _SECONDS[unit]
    return f"{amount:.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"


def parse_seconds(text: str) -> float:
    """The seconds in `450ms` or `1.5s`. Raises ValueError for anything else, also for a number without its unit."""
    found = re.fullmatch(rf"(?a)\s*((?:{_DECIMAL})(?:e[-+]?\d\d?)?)\s*([mun]?s)\s*", text.replace("µ", "u"))
    if found is None:
        raise ValueError(text)
    return float(found[1]) * _SECONDS[found[2]]


def parse_percentage(text: str) -> float:
    """`5%` as 0.05. Raises ValueError for anything else: of bare numbers, only 0 means one thing."""
    found = re.fullmatch(rf"(?a)\s*({_DECIMAL})\s*(%?)\s*", text)
    if found is None or (float(found[1]) and not found[2]):
        raise ValueError(text)
    return float(f"{found[1]}e-2")
