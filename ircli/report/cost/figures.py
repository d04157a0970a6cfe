"""The figures that CI gates on, and their parts, in words and in readable units."""

from __future__ import annotations

from math import inf

from ircli.support.units import format_bytes, format_flops, format_seconds

TITLES = {
    "recv_bytes": "traffic",
    "matmul_flops": "matmul work",
    "peak_memory_bytes": "peak memory",
    "step_time_s": "step time",
}


def format_amount(figure: str, amount: float | None, part: str | None = None) -> str:
    if amount is None:
        return "unknown"
    if figure == "step_time_s":
        return f"{amount:.1%}" if part else format_seconds(amount)
    return format_flops(round(amount)) if figure == "matmul_flops" else format_bytes(round(amount))


def format_percentage(fraction: float) -> str:
    """With three digits, so that a small one does not show as 0."""
    return f"{fraction:,.0%}" if 1 <= fraction < 1e6 else f"{100 * fraction:.3g}%"


def format_growth(growth: float) -> str:
    """`+43%`, or the factor where a percentage would be hard to read."""
    if growth == inf:
        return "from 0"
    if 99 <= growth < 1e12:
        return f"x{growth + 1:,.0f}"
    return f"{'-' if growth < 0 else '+'}{format_percentage(abs(growth))}"
