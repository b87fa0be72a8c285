"""Numbers as text, rounded exactly as the console's format.js rounds them, so that every output shows the same."""

from decimal import ROUND_HALF_UP, Decimal

_UNKNOWN = "\u2013"


def format_number(value: float | None, digits: int = 0) -> str:
    """Round to `digits` decimals. A tie goes away from zero, where Python's own formatting would round to even."""
    if value is None:
        return _UNKNOWN
    return f"{Decimal(str(value)).quantize(Decimal(10) ** -digits, ROUND_HALF_UP):,f}"


def format_measurement(value: float | None) -> str:
    """Round an area, a density or a distance: to three significant digits below 100, and else to a whole number."""
    if not value or abs(value) >= 100:
        return format_number(value)
    return format_number(value, 2 - Decimal(str(value)).adjusted()).rstrip("0").rstrip(".")


def format_bounds(bounds: dict[str, float] | None) -> str | None:
    return f"{format_measurement(bounds['low'])} to {format_measurement(bounds['high'])}" if bounds else None


def format_percent(fraction: float | None, digits: int = 0) -> str:
    return _UNKNOWN if fraction is None else f"{format_number(100 * fraction, digits)}%"


def format_interval(interval: dict[str, int]) -> str:
    return "{count:,} ({low:,} to {high:,})".format(**interval)
