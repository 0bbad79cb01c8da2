"""A figure's numbers, in its unit."""

from decimal import Decimal

PERCENT = "%"
UNITS = {
    "worst error": PERCENT,
    "divergence rate": PERCENT,
    "mean KL": "nats",
    "trimmed mean KL": "nats",
    "acceptance length": "tokens a step",
}


def unit_of(figure: str) -> str:
    """Empty for a score, which is in its metric's own."""
    return UNITS.get(figure.partition(": ")[2].removesuffix(" from the first baseline"), "")


def number(figure: str, value: float) -> str:
    if unit_of(figure) == PERCENT:
        return f"{Decimal(f'{value * 100:.3g}'):f}%"
    return f"{value:.3g}" if unit_of(figure) else f"{value:.4g}"


def with_unit(figure: str, numbers: str) -> str:
    return numbers if unit_of(figure) == PERCENT else f"{numbers} {unit_of(figure)}".strip()
