"""Reads notation without algebra: one spelling for each symbol, plain numbers and bracketed lists."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from surefoot.rewards.maths.numerals import in_digits

_HALF_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_HALF_WIDTH.update(zip(map(ord, "−–\u3000\xa0、￥。"), ["-", "-", " ", " ", ",", "¥", ". "], strict=True))
_COMMANDS = "πpi ∞infty ×times ·cdot ÷div ±pm ∓mp ≤le ≥ge ≠ne ≈approx ∪cup ∈in ∅emptyset √sqrt"
_FRACTIONS = {"½": r"\frac{1}{2}", "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
_SYMBOLS = {ord(entry[0]): f"\\{entry[1:]} " for entry in _COMMANDS.split()}
_SYMBOLS |= str.maketrans(_FRACTIONS)
_SYMBOLS |= {ord(unit): rf"\text{{{unicodedata.normalize('NFKD', unit)}}}" for unit in "㎜㎝㎞㎎㎏㎖"}
_SYMBOLS |= {ord("㎡"): r"\text{m}^2", ord("㎠"): r"\text{cm}^2", ord("㎥"): r"\text{m}^3", ord("㎤"): r"\text{cm}^3"}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_BOUND = r" *[a-z] ?(?:[<>]|\\[lg]e)(?:[^A-Za-z,<>\\或]|\\(?:frac|sqrt|pi))+"  # Such as "x>1".
# (pattern, replacement), applied in this order.
_SPELLINGS = [
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])|(?<!\\)\\[!()\[\]]|\*\*(?!\d)|^\*\*", ""),
    (r"\\q?quad|(?<!\\)\\[,;: ]|~", " "),
    (r"^(-?)\\?\$(-?[\d.,]+)$", r"\1\2 dollars"),
    (r"\\?\$|[€£¥]", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(le|ge|ne)q(?:slant)?", r"\\\1"),
    ("<=", r"\\le "),
    (">=", r"\\ge "),
    (r"\\lt\b", "<"),
    (r"\\gt\b", ">"),
    (r"\*\*", "^"),
    (r"\\%", "%"),
    (r"(?:\\text)?\{:\}", ":"),
    ("℃", "°C"),
    (r"(?<=\d) (?:\\Omega|Ω)$", " ohm"),
    (r"\\mu ?\\(?:text|mathrm)\{", r"\\text{u"),
    (r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf|it)|mbox) ?\{", r"\\text{"),
    (r"\\text\{(\s*(?:[ei]|or|and|或者?|和|且|[ap]\.?[mM]\.?|\(?[A-E]\)?|[^{}]*[\d,%][^{}]*)?\s*)\}", r" \1 "),
    (r"(?i)^ ?(?:\\text\{)?(?:the )?(?:final )?answer(?: is:?|:) ?\}? ?", ""),
    (r"(?<=\d) ?(?:\\text\{ ?\(([a-z]{2,})\) ?\}|\(\\text\{([a-z]+)\}\)|\(([一-鿿]+)\))$", r"\\text{\1\2\3}"),
    (r"(?:\\text\{)?(?:[Aa]ll real numbers|全体实数|ℝ)\}?", r"\\mathbb{R}"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup"),
    (r"\\[lc]dots|…", r"\\dots"),
    (r"\^(-\d+)", r"^{\1}"),
    (r"\\log_(\d) ?", r"\\log_{\1}"),
    (r"\\lg(?![a-z])", r"\\log_{10}"),
    (r"\\[dt]?binom ?(\d) ?(\d)|C_\{?(\d+)\}?\^(?:\{(\d+)\}|(\d))", r"\\binom{\1\3}{\2\4\5}"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
    (r"(\\(?:sin|cos|tan)(?:\^\d)?) ?(?:\(([\d.]+)°\)|([\d.]+)°)", r"\1(\\frac{\2\3\\pi}{180})"),
    (r"(?<=\d)\^\{?\\text\{(?:st|nd|rd|th)\}\}?|^[A-Z](?=\([^()]+,[^()]+\)$)", ""),  # "4th", and a point's name.
    (r"\\varnothing|\\emptyset|(?:\\text\{)?(?:[Nn]o (?:real )?solutions?|无解|空集)\}?", r"\\{\\}"),
    (rf"^({_BOUND})(?:, *)?(?:\bor\b|或者?)({_BOUND})$", r"\1 \\cup \2"),  # With a comma it could mean both at once.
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


def to_half_width(text: str) -> str:
    """Converts full-width digits, letters and punctuation to ASCII."""
    if text.isascii():
        return text
    return text.translate(_HALF_WIDTH)


def normalize(text: str) -> str:
    """Rewrites a LaTeX maths answer with one spelling for each symbol, and without delimiters or decoration."""
    if text.isascii() and text.isdigit():
        return text
    text = " ".join(to_half_width(text).translate(_SYMBOLS).split()).rstrip(".")
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda superscript: f"^{{{superscript[0].translate(_SUPERSCRIPTS)}}}", text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    if not re.search(r"[(\[]|\\\{", text):  # Inside brackets, "2,100" is two numbers.
        text = _THOUSANDS.sub(lambda digits: re.sub("[, ]", "", digits[0]), text)
    return in_digits(" ".join(text.split()).rstrip("., "))


def plain_number(text: str) -> Fraction | None:
    """Returns the exact value of an integer, a decimal, a repeating decimal or a fraction, or else None."""
    if text.startswith("-"):
        sign = -1
        text = text[1:].lstrip()
    else:
        sign = 1
        text = text.removeprefix("+")
    if re.fullmatch(r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?", text):
        return sign * Fraction(Decimal(text))
    fraction = re.fullmatch(r"(\d{0,99}) ?\\frac\{(\d{1,99})\}\{(\d{1,99})\}|()(\d{1,99})/(\d{1,99})", text)
    if fraction:
        whole, numerator, denominator = (int(part or 0) for part in fraction.groups() if part is not None)
        if not denominator:
            return None
        return sign * (whole + Fraction(numerator, denominator))
    repeating = re.fullmatch(r"(\d{0,99}\.(\d{0,99}))\\(?:overline|bar|dot)\{(\d{1,99})\}", text)
    if repeating:
        fixed_part, fixed_decimals, cycle = repeating.groups()
        repeating_part = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed_decimals))
        return sign * (Fraction(f"0{fixed_part}") + repeating_part)
    return None


def split(text: str, separator: str) -> list[str]:
    """Splits a maths expression at each match of the regex `separator` that is outside all brackets."""
    parts = []
    depth = 0
    start = 0
    for match in re.finditer(rf"([(\[{{]|\\langle|\\begin)|([)\]}}]|\\rangle|\\end)|{separator}", text):
        if match[1]:
            depth += 1
        elif match[2]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


class Bracketed(NamedTuple):
    """A set, tuple, interval or matrix."""

    brackets: str
    """The opening and the closing bracket, such as "{}" or "(]"."""
    entries: list[str]


def bracketed(text: str) -> Bracketed | None:
    """Parses a maths answer that is wholly one set, tuple, interval or matrix. Returns None for anything else."""
    matrix = re.fullmatch(r"[(\[]? ?\\begin\{(?:[pb]?matrix\}|array\}\{\w+\})(.*)\\end\{\w+\} ?[)\]]?", text)
    if matrix:
        return _matrix(matrix[1])
    match = re.fullmatch(r"(\\?\{|[(\[]|\\langle)(.*?)(\\?\}|[)\]]|\\rangle)", text)
    if not match:
        return None
    opening, body, closing = match.groups()
    is_unbalanced = bool(split(f"{body},", ",")[-1])
    if is_unbalanced or len(split(text, r"[^\\]")) > 1:  # Or something stands outside the brackets.
        return None
    brackets = (opening + closing).replace(r"\langle\rangle", "()").replace("\\", "")
    entries = []
    if body.strip():
        entries = split(body, ",")
    if brackets == "{}" or len(entries) > 1:
        return Bracketed(brackets, entries)
    return None


def _matrix(body: str) -> Bracketed | None:
    """Parses a LaTeX matrix's body into a tuple of its rows."""
    if "\\begin" in body:
        return None
    rows = []
    for line in body.split("\\\\"):
        row = line.replace("&", ",").strip()
        if "," in row:
            rows.append(f"({row})")
        elif row:
            rows.append(row)
    return Bracketed("()", rows)
