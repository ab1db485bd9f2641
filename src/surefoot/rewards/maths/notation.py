"""Read notation without algebra: one spelling for each symbol, plain numbers, units and bracketed lists."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from surefoot.rewards.maths.numerals import in_digits

_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {
    ord(wide): plain for wide, plain in zip("−–　\xa0、￥。", [*"--  ,¥", ". "], strict=True)
}
_COMMANDS = "πpi ∞infty ×times ·cdot ÷div ±pm ∓mp ≤le ≥ge ≠ne ≈approx ∪cup ∈in ∅emptyset √sqrt"
_SYMBOLS = {ord(entry[0]): f"\\{entry[1:]} " for entry in _COMMANDS.split()} | {
    ord(glyph): rf"\frac{{{top}}}{{{bottom}}}" for glyph, top, bottom in zip("½⅓⅔¼¾", "11213", "23344", strict=True)
}
_SYMBOLS |= {code: rf"\text{{{unicodedata.normalize('NFKD', chr(code))}}}" for code in map(ord, "㎜㎝㎞㎎㎏㎖")}
_SYMBOLS |= {ord("㎡"): r"\text{m}^2", ord("㎠"): r"\text{cm}^2", ord("㎥"): r"\text{m}^3", ord("㎤"): r"\text{cm}^3"}
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SPELLINGS = [
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])|(?<!\\)\\[!()\[\]]|\*\*(?!\d)|^\*\*", ""),
    (r"\\q?quad|(?<!\\)\\[,;: ]|~", " "),
    (r"^(-?)\\?\$(-?[\d.,]+)$", r"\1\2 dollars"),
    (r"\\?\$|[€£¥]", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(le|ge|ne)q(?:slant)?", r"\\\1"),
    *{"<=": r"\\le ", ">=": r"\\ge ", r"\\lt\b": "<", r"\\gt\b": ">", r"\*\*": "^", r"\\%": "%"}.items(),
    *{
        r"(?:\\text)?\{:\}": ":",
        "℃": "°C",
        r"(?<=\d) (?:\\Omega|Ω)$": " ohm",
        r"\\mu ?\\(?:text|mathrm)\{": r"\\text{u",
    }.items(),
    (r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf|it)|mbox) ?\{", r"\\text{"),
    (r"\\text\{(\s*(?:[ei]|or|and|或者?|和|且|[ap]\.?[mM]\.?|\(?[A-E]\)?|[^{}]*[\d,%][^{}]*)?\s*)\}", r" \1 "),
    (r"(?i)^ ?(?:\\text\{)?(?:the )?(?:final )?answer(?: is:?|:) ?\}? ?", ""),
    (r"(?<=\d) ?(?:\\text\{ ?\(([a-z]{2,})\) ?\}|\(\\text\{([a-z]+)\}\)|\(([一-鿿]+)\))$", r"\\text{\1\2\3}"),
    (r"(?:\\text\{)?(?:[Aa]ll real numbers|全体实数|ℝ)\}?", r"\\mathbb{R}"),
    *{r"(?<=[)\]]) ?U ?(?=[(\[])": r"\\cup", r"\\[lc]dots|…": r"\\dots", r"\^(-\d+)": r"^{\1}"}.items(),
    *{r"\\log_(\d) ?": r"\\log_{\1}", r"\\lg(?![a-z])": r"\\log_{10}"}.items(),
    (r"\\[dt]?binom ?(\d) ?(\d)|C_\{?(\d+)\}?\^(?:\{(\d+)\}|(\d))", r"\\binom{\1\3}{\2\4\5}"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
    (r"(\\(?:sin|cos|tan)(?:\^\d)?) ?(?:\(([\d.]+)°\)|([\d.]+)°)", r"\1(\\frac{\2\3\\pi}{180})"),
    (r"(?<=\d)\^\{?\\text\{(?:st|nd|rd|th)\}\}?|^[A-Z](?=\([^()]+,[^()]+\)$)", ""),  # "4th", and a point's name.
    (r"\\varnothing|\\emptyset|(?:\\text\{)?(?:[Nn]o (?:real )?solutions?|无解|空集)\}?", r"\\{\\}"),
    (r"(?:, *)?(?:\b(?:or|and)\b|或者?|和|且|;)", ", "),
    (r"^\\begin\{cases\}(.*)\\\\(.*)\\end\{cases\}$", r"\1, \2"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"\\frac ?(\d|\{\d+\}) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\{\{(\d+)\}\}", r"{\1}"),
    (r"\\sqrt (\d+|\([^()]*\))", r"\\sqrt{\1}"),
    (r"^([a-zA-Z]) ?\\approx|^ ?\\approx", r"\1="),
    (r"^=|\\approx[^,]*$", ""),
]
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!,?\d)")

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
    **{"yuan": "yuan 元=1", "degree": "° deg degree 度=1", "radian": "rad radian=1", "percent": "% percent=1"},
    "": "hundred=100; thousand=1e3; million=1e6; billion=1e9; trillion=1e12; 万=1e4; 亿=1e8",
}
_UNITS = {
    name: (dimension, Fraction(entry.split("=")[1]))
    for dimension, entries in _UNIT_TABLE.items()
    for entry in entries.split(";")
    for name in entry.split("=")[0].split()
}
_POWERS = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "立方": 3}
_NAMES = sorted({*_UNITS, *_POWERS, "per", "mph"} - {"in"}, key=len, reverse=True)  # In prose "in" is no unit.
UNIT_WORD = "|".join(rf"{name}(?:e?s)?(?![a-z])" if name.isascii() and name != "%" else name for name in _NAMES)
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


def narrow(text: str) -> str:
    """Full-width digits, letters and punctuation as ASCII."""
    return text if text.isascii() else text.translate(_NARROW)


def tidy(text: str) -> str:
    """One spelling for each symbol, without delimiters or decoration."""
    if text.isascii() and text.isdigit():
        return text
    text = " ".join(narrow(text).translate(_SYMBOLS).split()).rstrip(".")
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda raised: f"^{{{raised[0].translate(_RAISED)}}}", text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    if not re.search(r"[(\[]|\\\{", text):  # Inside brackets, "2,100" is two numbers.
        text = _THOUSANDS.sub(lambda digits: re.sub("[, ]", "", digits[0]), text)
    return in_digits(" ".join(text.split()).rstrip("., "))


def plain_number(text: str) -> Fraction | None:
    """The exact value of an integer, a decimal, a repeating decimal or a fraction."""
    sign, text = (-1, text[1:].lstrip()) if text.startswith("-") else (1, text.removeprefix("+"))
    if re.fullmatch(r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?", text):
        return sign * Fraction(Decimal(text))
    if match := re.fullmatch(r"(\d{0,99}) ?\\frac\{(\d{1,99})\}\{(\d{1,99})\}|()(\d{1,99})/(\d{1,99})", text):
        whole, top, bottom = (int(part or 0) for part in match.groups() if part is not None)
        return sign * (whole + Fraction(top, bottom)) if bottom else None
    if match := re.fullmatch(r"(\d{0,99}\.(\d{0,99}))\\(?:overline|bar|dot)\{(\d{1,99})\}", text):
        cycle = Fraction(int(match[3]), (10 ** len(match[3]) - 1) * 10 ** len(match[2]))
        return sign * (Fraction(f"0{match[1]}") + cycle)
    return None


def quantity(text: str) -> Quantity:
    """Separate a value from the unit or noun that follows it."""
    if total := _compound(text):
        return total
    start = _UNIT_START.search(text, 1)
    unit = re.sub(r"\\text|\\cdot|[{}]", " ", text[start.start() :]).lower() if start else ""
    if (
        not start
        or plain_number(text) is not None
        or not re.fullmatch(r"(?:\^ ?-?[123]|[a-z一-鿿%°/. ]|(?<=[a-z]{2})-(?=[a-z]{2}))+", unit)
    ):
        return Quantity(text)
    multiplier, size, nouns, side, power = Fraction(1), Fraction(1), set(), 1, 1
    dimensions: Counter[str] = Counter()
    words = rf"({UNIT_WORD}|[a-z]+|[一-鿿/])(?: *\^ ?(-?\d))?"
    for word, exponent in re.findall(words, unit.replace("mph", "mi/h").replace("每", "/")):
        name = next((stem for stem in (word, word.removesuffix("s"), word.removesuffix("es")) if stem in _UNITS), "")
        if word in ("per", "/"):
            side = -1
        elif word in _POWERS:
            power = _POWERS[word]
        elif not name:
            nouns.add(word.removesuffix("s"))
        elif not _UNITS[name][0]:
            multiplier *= _UNITS[name][1]
        else:
            times, power = side * power * int(exponent or 1), 1
            dimensions[_UNITS[name][0]] += times
            size *= _UNITS[name][1] ** times
    return Quantity(text[: start.start()].strip(), multiplier, size, frozenset(dimensions.items()), frozenset(nouns))


def _compound(text: str) -> Quantity | None:
    """An amount in falling units of one kind, such as "1 hour 30 minutes", counted in the smallest."""
    texts = re.split(r"(?<=[a-z}一-鿿]) ?(?=\d)", text)
    if not 1 < len(texts) < 4 or not all(re.match(r"\d{1,9}(?![\d.])", part) for part in texts):
        return None
    parts = [quantity(part) for part in texts]
    if not all(part.value.isdecimal() and part.dimensions and part.dimensions == parts[0].dimensions for part in parts):
        return None
    total = sum(int(part.value) * part.size for part in parts) / parts[-1].size
    return parts[-1]._replace(value=str(total)) if all(a.size > b.size for a, b in pairwise(parts)) else None


def split(text: str, separator: str) -> list[str]:
    """Split at each match of `separator` that is outside all brackets."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(rf"([(\[{{]|\\langle|\\begin)|([)\]}}]|\\rangle|\\end)|{separator}", text):
        depth += bool(match[1]) - bool(match[2])
        if depth == 0 and not (match[1] or match[2]):
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def bracketed(text: str) -> tuple[str, list[str]] | None:
    """The brackets and entries of a set, tuple, interval or matrix."""
    if matrix := re.fullmatch(r"[(\[]? ?\\begin\{(?:[pb]?matrix\}|array\}\{\w+\})(.*)\\end\{\w+\} ?[)\]]?", text):
        rows = [row.replace("&", ",").strip() for row in matrix[1].split("\\\\") if row.strip()]
        return None if "\\begin" in matrix[1] else ("()", [f"({row})" if "," in row else row for row in rows])
    match = re.fullmatch(r"(\\?\{|[(\[]|\\langle)(.*?)(\\?\}|[)\]]|\\rangle)", text)
    if not match or split(f"{match[2]},", ",")[-1] or len(split(text, r"[^\\]")) > 1:
        return None
    brackets = (match[1] + match[3]).replace(r"\langle\rangle", "()").replace("\\", "")
    entries = split(match[2], ",") if match[2].strip() else []
    return (brackets, entries) if brackets == "{}" or len(entries) > 1 else None
