"""The words by which Python reads a table's cells, for the JavaScript that reads them alike."""

from typing import Any

from gradloom.data.tables import dates, numbers, spelling


def vocabulary() -> dict[str, Any]:
    return {
        "currency": numbers.CURRENCY,  # a regular expression, which both languages must accept
        "same_currency": numbers.SAME_CURRENCY,
        "multipliers": numbers.MULTIPLIERS,
        "months": dates.MONTHS,
        "no_quantity": sorted(spelling.NO_QUANTITY),
        "truths": spelling.TRUTHS,
    }
