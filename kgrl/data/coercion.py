"""Recognizes the type coercion that spreadsheets and data frames apply to ids, such as "005" to "5"."""

import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from datetime import date, datetime
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal

_SPREADSHEET_DIGITS = 15
_SERIAL_EPOCH = date(1899, 12, 30)
_NULL_STRINGS = {"na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none"}
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?", re.ASCII)
_SAVED_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:,\d{3})*(?:[.,](?:0|\d*[1-9]))?", re.ASCII)
_SCIENTIFIC_NUMBER = re.compile(r"-?[1-9](?:[.,]\d+)?[eE][-+]\d{2,3}", re.ASCII)
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_FIELDS = {"y": r"(?P<year>(?:19|20)?\d\d)", "m": rf"(?P<month>\d\d?|{'|'.join(_MONTHS)})", "d": r"(?P<day>\d\d?)"}
_SEPARATOR = r"(?:[-/. ]|, |(?<=[a-z])|(?=[a-z]))"
_FIELD_ORDERS = ("ymd", "dmy", "mdy", "dm", "md", "my", "ym", "")
_TIME = r"(?:(?:^|[ t])(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))? ?(?P<period>[ap]m)?)?"
_DATE_FORMATS = [re.compile(_SEPARATOR.join(_FIELDS[field] for field in order) + _TIME) for order in _FIELD_ORDERS]


def is_coerced_from(cell: str, id_: str) -> bool:
    """Return whether loading and saving `id_` in a spreadsheet or a data frame can produce `cell`."""
    if list_stored_values(id_).isdisjoint(list_displayed_values(cell)):
        return False
    # A spreadsheet does not reorder a date's fields within one format, as from 2020-01-02 to 2020-02-01.
    has_same_format = re.sub(r"\d\d?", "0", cell) == re.sub(r"\d\d?", "0", id_)
    has_same_fields = re.findall(r"[1-9]\d*", cell) == re.findall(r"[1-9]\d*", id_)
    return not (_parse_dates(cell) and has_same_format and not has_same_fields)


def list_stored_values(id_: str) -> set[Hashable]:
    """Return the values that a spreadsheet or a data frame may store for `id_`."""
    text = unicodedata.normalize("NFC", id_.lstrip("'"))
    values: set[Hashable] = {text, _NON_ASCII.sub("?", text), *_parse_dates(id_)}  # A code page may lack a character.
    if id_.casefold() in _NULL_STRINGS:
        values.add("")
    if id_.casefold() in ("true", "false"):
        values |= {id_.upper(), id_.title()}
    if re.fullmatch(r"\d{4}-\d\d-\d\d", id_):
        with suppress(ValueError):
            values.add(str((date.fromisoformat(id_) - _SERIAL_EPOCH).days))
    for number in _parse_numbers(id_):
        values |= {number, Decimal(float(number)), Decimal(repr(float(number)))}
        values |= {Context(_SPREADSHEET_DIGITS, rounding).plus(number) for rounding in (ROUND_DOWN, ROUND_HALF_UP)}
        values |= {("scientific", Context(digits, ROUND_HALF_UP).plus(number)) for digits in range(1, 7)}
    return values


def list_displayed_values(cell: str) -> set[Hashable]:
    """Return the values that a spreadsheet or a data frame may have saved as `cell`."""
    text = unicodedata.normalize("NFC", cell.lstrip("'"))
    values: set[Hashable] = {_NON_ASCII.sub("?", text) if "?" in text else text}
    for number in _parse_numbers(cell):
        if _SCIENTIFIC_NUMBER.fullmatch(cell):
            values |= {number, ("scientific", number)}
        elif _SAVED_NUMBER.fullmatch(cell):
            values.add(number)
    for year, timestamp in _parse_dates(cell):
        values |= {(year, timestamp), (None, timestamp)}  # A spreadsheet gives a date without a year the current one.
    return values


def _parse_numbers(text: str) -> list[Decimal]:
    """Return the values of `text` with a comma as the decimal separator, and as the thousands separator."""
    variants = [text.replace(",", ".")]
    if _GROUPED_NUMBER.fullmatch(text):
        variants.append(text.replace(",", ""))
    return [Decimal(variant) for variant in variants if _NUMBER.fullmatch(variant)]


def _parse_dates(text: str) -> set[tuple[str | None, datetime]]:
    """Return each valid parse of `text` as a date or a time: its two-digit year, and the rest within a leap year."""
    parses: set[tuple[str | None, datetime]] = set()
    if not text or _parse_numbers(text):
        return parses
    for match in filter(None, (pattern.fullmatch(text.casefold()) for pattern in _DATE_FORMATS)):
        fields = {name: value for name, value in match.groupdict().items() if value}
        month = fields.get("month", "1")
        hour, minute, second = (int(fields.get(name, 0)) for name in ("hour", "minute", "second"))
        if "period" in fields:
            hour = hour % 12 + (12 if fields["period"] == "pm" else 0)
        with suppress(ValueError):
            timestamp = datetime(
                2000, _MONTHS.get(month) or int(month), int(fields.get("day", 1)), hour, minute, second
            )
            parses.add((fields.get("year", "")[-2:] or None, timestamp))
    return parses
