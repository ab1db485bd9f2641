"""Numbers written in English or Chinese words."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ENGLISH = dict(zip(_SMALL.split(), range(20), strict=True))
_ENGLISH.update(zip(_TENS.split(), range(20, 100, 10), strict=True))
_DIGITS = str.maketrans("零一二两三四五六七八九", "01223456789")
_PLACES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
_WHOLE = "[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,20}"
# Only a counting word or a unit may follow: the 三 of 三角形 (triangle) is no answer.
_CHINESE = re.compile(
    rf"(负)?(?:({_WHOLE}|百)分之)?({_WHOLE})(?:点([零一二三四五六七八九]+))?([个种人只本次天元岁米克度]|厘米|小时|分钟)?"
)


def in_digits(text: str) -> str:
    """Returns the text in digits if all of it is a number in words, and otherwise unchanged."""
    words = re.split("[- ]", text.removeprefix(r"\text{").removesuffix("}").strip().lower())
    if all(word in _ENGLISH for word in words):
        numbers = [_ENGLISH[word] for word in words]
        is_tens_and_units = len(numbers) == 2 and numbers[0] >= 20 and 0 < numbers[1] < 10
        if len(numbers) == 1 or is_tens_and_units:
            return str(sum(numbers))
        return text
    match = _CHINESE.fullmatch("".join(words))
    if not match:
        return text
    minus, denominator, whole, decimals, unit = match.groups("")
    number = str(_chinese_integer(whole))
    if minus:
        number = "-" + number
    if decimals:
        number += "." + decimals.translate(_DIGITS)
    if denominator == "百":
        number += "%"
    elif denominator:
        number += f"/{_chinese_integer(denominator)}"
    return number + unit


def _chinese_integer(text: str) -> int:
    for place, size in _PLACES.items():
        high, found, low = text.partition(place)
        if found:
            rest = _chinese_integer(low)
            if len(low) == 1 and low not in _PLACES:  # 一百二 is 120.
                rest *= size // 10
            return (_chinese_integer(high) or 1) * size + rest
    return int(text.translate(_DIGITS) or 0)
