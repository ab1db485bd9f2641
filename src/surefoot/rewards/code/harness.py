"""Runs a solution and one test inside the sandbox, and reports the values that the test saw as plain data.

This file's text is sent to the sandbox, so it imports nothing from surefoot. The grader imports it for `decode`.
"""

import json
import os
import sys

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: object) -> object:
    """JSON that keeps Python's types apart and leaves behind any `__eq__` of the solution's own."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        if value.bit_length() < 64:
            return value
        return ["int", hex(value)]  # Python refuses to read long decimals.
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return encode(value.tolist())
    if hasattr(value, "as_integer_ratio"):  # Fraction and Decimal.
        numerator, denominator = value.as_integer_ratio()
        if denominator == 1:
            return encode(numerator)
        return encode(numerator / denominator)
    raise TypeError(f"{type(value).__name__} is not plain data")


def decode(data: object) -> object:
    if not isinstance(data, list):
        return data
    name, body = data
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(decode, body))
    if name == "dict":
        return {decode(key): decode(item) for key, item in body}
    if name == "int":
        return int(body, 16)
    if name == "bytes":
        return bytes.fromhex(body)
    return complex(*body)


def _equal(left: object, right: object) -> bool:
    """`==` for a test whose expected value is computed. An object never equals plain data."""
    plain = []
    for value in (left, right):
        try:
            plain.append(decode(json.loads(json.dumps(encode(value)))))
        except TypeError:
            continue
    if not plain:
        return bool(left == right)
    return len(plain) == 2 and plain[0] == plain[1]


def run(sources: list[str], end_token: str) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the solution prints is not part of the report.
    module = type(sys)("solution")  # Not __main__: a demonstration must not run.
    sys.modules["solution"] = module

    def report(key: object, value: object) -> None:
        print(json.dumps([key, encode(value)]), file=channel, flush=True)

    for source in sources:
        vars(module).update(__report__=report, __equal__=_equal, __loads__=json.loads)
        exec(compile(source, "solution.py", "exec"), vars(module))
    report("end", end_token)
    os._exit(0)  # Threads that the solution left behind do not matter now.
