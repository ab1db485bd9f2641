"""Separates a value from its unit, and works out the unit's size and dimensions."""

import re
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from surefoot.rewards.maths.notation import plain_number

# For each dimension, each unit's names and its size in the first unit.
_UNIT_TABLE = {
    "length": "m meter metre 米=1; km kilometer kilometre 千米 公里=1000; dm 分米=.1;"
    "cm centimeter centimetre 厘米=.01; mm millimeter millimetre 毫米=.001;"
    "in inch=.0254; ft foot feet=.3048; yd yard=.9144; mi mile=1609.344",
    "mass": "g gram 克=1; kg kilogram 千克 公斤=1000; mg milligram=.001; tonne 吨=1e6; lb pound=453.59237;"
    "oz ounce=28.349523125",
    "time": "s sec second 秒=1; min minute 分钟=60; h hr hour 小时=3600; day 天=86400; week 周=604800",
    "calendar": "month 个月=1; year 年=12",
    "volume": "l liter litre 升=1; ml milliliter millilitre 毫升=.001; gal gallon=3.785411784",
    "money": "dollar usd 美元=1; cent=.01",
    "yuan": "yuan 元=1",
    "degree": "° deg degree 度=1",
    "radian": "rad radian=1",
    "percent": "% percent=1",
    "": "hundred=100; thousand=1e3; million=1e6; billion=1e9; trillion=1e12; 万=1e4; 亿=1e8",
}


class _Unit(NamedTuple):
    dimension: str
    """What the unit measures, such as "length". It is empty for a multiplier such as "million"."""
    size: Fraction


def _units_by_name() -> dict[str, _Unit]:
    units = {}
    for dimension, entries in _UNIT_TABLE.items():
        for entry in entries.split(";"):
            names, size = entry.split("=")
            for name in names.split():
                units[name] = _Unit(dimension, Fraction(size))
    return units


def _name_pattern(name: str) -> str:
    """Returns the regex for a unit's name. An English name may be plural, and must end its word."""
    if name.isascii() and name != "%":
        return rf"{name}(?:e?s)?(?![a-z])"
    return name


_UNITS = _units_by_name()
_POWERS = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "立方": 3}
_NAMES = sorted({*_UNITS, *_POWERS, "per", "mph"} - {"in"}, key=len, reverse=True)  # In prose "in" is no unit.
UNIT_WORD = "|".join(map(_name_pattern, _NAMES))
_UNIT_START = re.compile(
    rf"\\text\{{|[%°一-鿿]|(?<=[\d}} ])(?![a-z]s?\b)(?:{UNIT_WORD})|(?<=\d )(?:[mgslLh]|in)\b|(?<=\d)(?:st|nd|rd|th)\b"
    r"|(?<=[\d}] )(?!sqrt|sin|cos|tan|log|abc|xyz)[A-Za-z]{3}"
)


class Quantity(NamedTuple):
    value: str
    multiplier: Fraction = Fraction(1)  # From words such as "million".
    size: Fraction = Fraction(1)
    dimensions: frozenset[tuple[str, int]] = frozenset()
    nouns: frozenset[str] = frozenset()


def quantity(text: str) -> Quantity:
    """Splits a maths answer such as "5 km" into its value and the unit or noun that follows it."""
    total = _compound(text)
    if total:
        return total
    start = _UNIT_START.search(text, 1)
    if not start or plain_number(text) is not None:
        return Quantity(text)
    unit_text = re.sub(r"\\text|\\cdot|[{}]", " ", text[start.start() :]).lower()
    if not re.fullmatch(r"(?:\^ ?-?[123]|[a-z一-鿿%°/. ]|(?<=[a-z]{2})-(?=[a-z]{2}))+", unit_text):
        return Quantity(text)
    return _with_unit(text[: start.start()].strip(), unit_text)


def _with_unit(value: str, unit_text: str) -> Quantity:
    multiplier = Fraction(1)
    size = Fraction(1)
    dimensions: Counter[str] = Counter()
    nouns = set()
    sign = 1  # The exponents' sign: -1 after "per".
    next_power = 1  # From "square" or "cubic".
    word_pattern = rf"({UNIT_WORD}|[a-z]+|[一-鿿/])(?: *\^ ?(-?\d))?"
    for word, exponent in re.findall(word_pattern, unit_text.replace("mph", "mi/h").replace("每", "/")):
        unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s")) or _UNITS.get(word.removesuffix("es"))
        if word in ("per", "/"):
            sign = -1
        elif word in _POWERS:
            next_power = _POWERS[word]
        elif unit is None:
            nouns.add(word.removesuffix("s"))
        elif not unit.dimension:
            multiplier *= unit.size
        else:
            power = sign * next_power * int(exponent or 1)
            next_power = 1
            dimensions[unit.dimension] += power
            size *= unit.size**power
    return Quantity(value, multiplier, size, frozenset(dimensions.items()), frozenset(nouns))


def _compound(text: str) -> Quantity | None:
    """Parses an amount in falling units of one kind, such as "1 hour 30 minutes", into the smallest unit."""
    texts = re.split(r"(?<=[a-z}一-鿿]) ?(?=\d)", text)
    if not 1 < len(texts) < 4 or not all(re.match(r"\d{1,9}(?![\d.])", part) for part in texts):
        return None
    parts = [quantity(part) for part in texts]
    for part in parts:
        if not (part.value.isdecimal() and part.dimensions and part.dimensions == parts[0].dimensions):
            return None
    for larger, smaller in pairwise(parts):
        if larger.size <= smaller.size:
            return None
    smallest = parts[-1]
    total = sum(int(part.value) * part.size for part in parts) / smallest.size
    return smallest._replace(value=str(total))
