"""Numbers and text as people read them."""

import re

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(amount: float) -> str:
    """With enough decimals that a small amount is not shown as nothing."""
    decimals = 2 if amount >= 1 or not amount else 4 if amount >= 0.001 else 6
    return f"${amount:,.{decimals}f}"


def share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def percent(fraction: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if fraction is None:
        return "-"
    return f"{fraction if fraction in (0, 1) else min(max(fraction, 0.01), 0.99):.0%}"


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"


def seconds_in(text: str) -> float:
    """Reads `90`, `90s`, `30m`, `12h` or `2d`. Raises ValueError."""
    if not (found := re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?) ?([smhd]?)", text.strip())):
        raise ValueError("use a time such as 90s, 30m or 12h")
    return float(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2], 1)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
