"""Formats times, sizes, shares and counts for messages, in ASCII."""

from __future__ import annotations


def duration(seconds: float) -> str:
    if seconds < 1e-7:
        return "under 0.1 us"
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.1f} {unit}"


def with_spread(seconds: float, spread: float | None) -> str:
    """Such as "1.5 ms +-3%"."""
    return duration(seconds) + (f" +-{spread:.0%}" if spread else "")


def amount(value: float, unit: str) -> str:
    """Such as "1.5 GB"."""
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} T{unit}"


def share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.01 else "<1%"


def count(number: int, singular: str, plural: str = "") -> str:
    """Such as "2 kernels"."""
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
