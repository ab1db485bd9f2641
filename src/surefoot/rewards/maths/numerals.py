"""Numbers written in English or Chinese words."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ENGLISH = {word: n for n, word in enumerate(_SMALL.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
_DIGITS = str.maketrans("零一二两三四五六七八九", "01223456789")
_PLACES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
_WHOLE = "[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,20}"
# Only a counting word or a unit may follow: the 三 of 三角形 (triangle) is no answer.
_CHINESE = re.compile(
    rf"(负)?(?:({_WHOLE}|百)分之)?({_WHOLE})(?:点([零一二三四五六七八九]+))?([个种人只本次天元岁米克度]|厘米|小时|分钟)?"
)


def in_digits(text: str) -> str:
    """The text in digits if all of it is a number in words, and otherwise unchanged."""
    words = re.split("[- ]", text.removeprefix(r"\text{").removesuffix("}").strip().lower())
    if all(word in _ENGLISH for word in words):
        first, *rest = (_ENGLISH[word] for word in words)
        return str(first + sum(rest)) if not rest or (len(rest) == 1 and first >= 20 and 0 < rest[0] < 10) else text
    if not (match := _CHINESE.fullmatch("".join(words))):
        return text
    minus, bottom, whole, decimals, unit = match.groups("")
    number = f"{'-' if minus else ''}{_whole(whole)}{'.' + decimals.translate(_DIGITS) if decimals else ''}"
    return number + ("%" if bottom == "百" else f"/{_whole(bottom)}" if bottom else "") + unit


def _whole(text: str) -> int:
    for place, size in _PLACES.items():
        high, found, low = text.partition(place)
        if found:
            rest = _whole(low) * (size // 10 if len(low) == 1 and low not in _PLACES else 1)  # 一百二 is 120.
            return (_whole(high) or 1) * size + rest
    return int(text.translate(_DIGITS) or 0)
