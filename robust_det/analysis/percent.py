"""Writes fractions in percent."""


def percent(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{100 * value:.{digits}f}"


def signed(difference: float) -> str:
    """Write a difference in points, with its sign."""
    return f"{100 * difference:+.1f}" if abs(difference) >= 5e-4 else "0.0"


def beside_limit(value: float, limit: float) -> str:
    """Write a figure with enough digits to show on which side of the limit it lies."""
    texts = (percent(value, digits) for digits in range(1, 12))
    is_under = value < limit - 1e-12
    return next((text for text in texts if (float(text) < round(100 * limit, 10)) == is_under), "0")
