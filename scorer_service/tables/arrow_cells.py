"""Arrow's values as people write them. An odd value spoils only its cell."""

import functools
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa

from scorer_service.tables.table import ClassName, Unreadable, cell_text, plain_cell, unreadable_in

LISTS = pa.ListScalar, pa.LargeListScalar, pa.FixedSizeListScalar
# Up to this many decimals, zeros at the end are meant, as in 12.50. More are a default's padding.
MEANT_DECIMALS = 4
# pandas stores a period as a count of these from 1970.
PERIOD_UNITS = {"period[Y-DEC]": "Y", "period[M]": "M", "period[D]": "D", "period[h]": "h"}
NO_CLASS = -1  # Hugging Face's mark for a row with no label.


def arrow_cell(value: Any, feature: Any = None) -> object:
    """`feature` is Hugging Face's description of the column, or else pandas' name for its type."""
    cell = _converted(value, feature)
    if isinstance(cell, dict | list) and (inner := unreadable_in(cell)):
        return Unreadable(cell_text(cell), inner.problem)
    return cell


def _converted(value: Any, feature: Any) -> object:
    if not value.is_valid:
        return None
    if isinstance(value, pa.DictionaryScalar):
        return _converted(value.value, feature)
    if isinstance(value, pa.MapScalar):
        return [[_converted(part, None) for part in pair.values()] for pair in value.values]
    if isinstance(value, LISTS):
        inner = feature[0] if feature and isinstance(feature, list) else _part(feature, "feature")
        return [_converted(item, inner) for item in value.values]
    if isinstance(value, pa.StructScalar):
        return {key: _converted(item, _part(feature, key)) for key, item in value.items()}
    if _part(feature, "_type") == "ClassLabel" and pa.types.is_integer(value.type):
        return _class_name(value.as_py(), feature.get("names"))
    if isinstance(feature, str) and feature in PERIOD_UNITS:
        count = (value.value if isinstance(value, pa.ExtensionScalar) else value).as_py()
        if isinstance(count, int):
            return str(np.array(count).astype(f"datetime64[{PERIOD_UNITS[feature]}]"))
    if pa.types.is_floating(value.type):
        return _float(value.as_py(), value.type.bit_width)
    if pa.types.is_decimal(value.type):
        digits = f"{value.as_py():f}"
        return digits.rstrip("0").rstrip(".") if value.type.scale > MEANT_DECIMALS else digits
    if isinstance(value, pa.TimestampScalar) and value.type.tz:
        value = pa.scalar(value.value, pa.timestamp(value.type.unit, _known_zone(value.type.tz)))
    try:
        return plain_cell(value.as_py())
    except UnicodeDecodeError as error:
        return Unreadable(error.object.decode(errors="backslashreplace"), "a cell is not UTF-8")
    except (OverflowError, ValueError):  # Python's times end at the year 9999, and at microseconds.
        text = value.cast(pa.string()).as_py()
        if text.startswith("<value out of range"):
            return Unreadable(str(value.value), f"a cell is out of range for {value.type}")
        return text


def _part(feature: Any, key: str) -> Any:
    return feature.get(key) if isinstance(feature, dict) else None


def _class_name(number: int, names: list[str] | None) -> object:
    if number == NO_CLASS:
        return None
    if not names:
        return number
    if not 0 <= number < len(names):
        return Unreadable(str(number), f"{number} is none of the file's {len(names)} classes")
    return ClassName(names, number)


def _float(number: float, bits: int) -> object:
    """With the fewest digits that give the same number at that width."""
    if math.isinf(number):
        return "Infinity" if number > 0 else "-Infinity"
    return None if math.isnan(number) else float(str(np.dtype(f"float{bits}").type(number)))


@functools.cache
def _known_zone(zone: str) -> str:
    """Times are stored in UTC, so UTC gives the same moment where a zone, such as Z, is unknown."""
    if offset := re.fullmatch(r"([+-]\d\d)(\d\d)?", zone):
        zone = f"{offset[1]}:{offset[2] or '00'}"
    try:
        pa.scalar(0, pa.timestamp("s", zone)).as_py()
    except (ValueError, LookupError):
        return "UTC"
    return zone
