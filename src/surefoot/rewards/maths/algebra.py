"""Compare expressions and relations with math-verify and SymPy: exactly, quietly and within a time limit."""

import logging
import re
import signal
import threading
import warnings
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from math_verify.errors import TimeoutException

from surefoot.rewards.maths.notation import Bracketed, bracketed, plain_number, split
from surefoot.rewards.maths.units import quantity

CPU_SECONDS = 3.0
_MAX_BITS = 100_000
_HUGE = sympy.Function("huge", positive=True)  # Stands for a number too large to write out.
_RELATIONS = {"=": sympy.Eq, "<": sympy.Lt, ">": sympy.Gt, r"\le": sympy.Le, r"\ge": sympy.Ge, r"\ne": sympy.Ne}
_RELATION = r"[=<>]|\\(?:le|ge|ne)(?![a-z])"
_LARGE_BINOMIAL = re.compile(r"\\[dt]?binom\{(\d{5,}|[^{}^]*\^(?:\{\d+\}|\d))\}\{((?:[^{}]|\{\d+\})+)\}")
_SERIES_CHARACTERS = re.compile(r"(?:[A-Za-z\d\\ {}()\[\]^+\-*/=!,|]|(?<![A-Za-z}])\.|_(?!_))*")
_SERIES_COMMANDS = re.compile(
    "sum|prod|limits|infty|frac|sqrt|binom|cdot|times|div|pi|exp|log|ln|(arc)?(sin|cos|tan)h?|[lr]floor|[lr]ceil"
    "|alpha|beta|gamma|delta|epsilon|theta|lambda|mu|sigma|phi|omega"
)
# Units are gone by now, and math-verify would take the last letter of "2 c" for one.
_LATEX = LatexExtractionConfig(normalization_config=LatexNormalizationConfig(malformed_operators=True, nits=True))

logging.getLogger("math_verify").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"(sympy|mpmath|math_verify|latex2sympy2_extended)\b")


def _time_limited(compare: Callable[..., bool]) -> Callable[..., bool]:
    """Wraps a comparison of maths answers in a cache and a CPU time limit. Errors other than a timeout give False."""

    def expire(*_: object) -> None:
        raise TimeoutException  # A BaseException, so it passes through the libraries' own handlers.

    def limited(*arguments: Any) -> bool:
        # CPU time keeps verdicts independent of load, and leaves SIGALRM to the caller.
        timed = threading.current_thread() is threading.main_thread()
        if timed:
            previous = signal.signal(signal.SIGVTALRM, expire)
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS, 0.5)
        try:
            return compare(*arguments)
        except TimeoutException:
            raise TimeoutError from None
        except Exception:
            return False
        finally:
            if timed:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                signal.signal(signal.SIGVTALRM, previous)

    return lru_cache(maxsize=1024)(limited)  # A group's answers repeat.


@_time_limited
def same_expression(gold_text: str, answer_text: str, scale: Fraction, tolerance: Fraction) -> bool:
    return _equal(_parse_expression(gold_text), _parse_expression(answer_text) * sympy.Rational(scale), tolerance)


def _equal(gold: Any, answer: Any, tolerance: Fraction = Fraction(0)) -> bool:
    if gold.has(sympy.nan, sympy.zoo):
        return False
    if gold == answer:
        return True
    difference = gold - answer
    if difference.is_Matrix:
        return bool(sympy.simplify(difference).is_zero_matrix)
    if difference.has(_HUGE):
        return bool(sympy.expand(difference) == 0)
    symbols = sorted(difference.free_symbols, key=str)
    test_point = {}
    for index, symbol in enumerate(symbols):
        test_point[symbol] = sympy.Rational(7 + 3 * index, 11)
    sample = difference.subs(test_point)
    rough = abs(sample.evalf(30, maxn=200))
    fine = abs(sample.evalf(60, maxn=400))
    if rough.is_Number and fine.is_Number and fine.is_finite:
        # A real difference, however tiny, stays put as precision grows. Rounding noise shrinks.
        if fine > sympy.Rational(tolerance) and fine > rough / 2 > fine / 4:
            return False
        if not symbols:
            return True
    return _verified(gold, answer)


@_time_limited
def same_region(golds: tuple[str, ...], answers: tuple[str, ...]) -> bool:
    """Whether two lists of equations, inequalities or intervals allow the same values."""
    gold = [_relation_chain(item) for item in golds]
    answer = [_relation_chain(item) for item in answers]
    relations = []
    for chain in gold + answer:
        relations += chain
    if all(gold) and all(answer):
        if _covers(gold, answer) and _covers(answer, gold):
            return True
        if all(relation.rel_op == "==" for relation in relations):
            return False
    if len(sympy.Tuple(*relations).free_symbols) > 1:
        return False
    gold_pieces = _pieces(_real_set(golds))
    answer_pieces = _pieces(_real_set(answers))
    if len(gold_pieces) != len(answer_pieces):
        return False
    return all(any(_same_piece(piece, other) for other in answer_pieces) for piece in gold_pieces)


def _pieces(region: Any) -> list[Any]:
    """Returns the intervals and the single points that make up a SymPy set of real numbers."""
    parts = [region]
    if region.is_Union:
        parts = region.args
    pieces: list[Any] = []
    for part in parts:
        if part.is_FiniteSet:
            pieces += map(sympy.FiniteSet, part.args)
        else:
            pieces.append(part)
    return pieces


def _same_piece(gold: Any, answer: Any) -> bool:
    # math-verify would take an open interval for the set of its ends, and rounds them.
    if gold.is_Interval and answer.is_Interval:
        same_brackets = (gold.left_open, gold.right_open) == (answer.left_open, answer.right_open)
        return same_brackets and _equal(gold.start, answer.start) and _equal(gold.end, answer.end)
    if gold.is_FiniteSet and answer.is_FiniteSet and gold.args and answer.args:
        return _equal(gold.args[0], answer.args[0])
    return bool(gold == answer)


def _verified(gold: Any, answer: Any) -> bool:
    # With raise_on_error our timeout gets through. The default precision would round small differences to 0.
    return bool(verify(gold, answer, numeric_precision=100, timeout_seconds=None, raise_on_error=True))


@lru_cache(maxsize=1024)
def _parse_expression(text: str) -> Any:
    if "e" not in text:
        number = plain_number(text)
        if number is not None:
            return sympy.Rational(number)
    text = re.sub(r"(?<![_^\d])(\d+|\)) ?(?=\()", r"\1\\cdot", text)  # math-verify reads "2(3)" as 2+3.
    text = _LARGE_BINOMIAL.sub(r"\\frac{(\1)!}{(\2)!\\cdot(\1-(\2))!}", text)  # The parser would multiply it out.
    if re.search(r"\\(?:gcd|lcm|[dt]?binom|sqrt\[|\{).*(?:\^\{?\d+){2}", text):
        raise ValueError("the parser would evaluate a power tower here")
    if re.search(r"\\(?:sum|prod)", text) and not _is_plain_series(text):
        raise ValueError("SymPy sums a series by running its terms as Python, names included")
    text = re.sub(r"(?<![\\a-z])pi\b", r"\\pi", text)
    parsed = parse(f"$${text}$$", [_LATEX], "no_fallback", "first_match", 0, raise_on_error=True)
    return _evaluate(parsed[0])


def _is_plain_series(text: str) -> bool:
    """Whether a LaTeX maths answer has only numbers, operators, single letters and commands that take no free text."""
    commands = re.findall(r"\\([A-Za-z]+)", text)
    return all(map(_SERIES_COMMANDS.fullmatch, commands)) and bool(_SERIES_CHARACTERS.fullmatch(text))


def _evaluate(node: Any) -> Any:
    """Evaluates a SymPy expression exactly, from the leaves up, without ever writing out a huge number."""
    if node.is_Matrix and hasattr(node, "applyfunc") and not node.is_MatrixExpr:
        return node.applyfunc(_evaluate)
    if node.is_Float:
        return sympy.Rational(str(node))
    if node.is_Symbol:
        if node.name == "i":
            return sympy.I
        return sympy.Symbol(node.name, real=True)
    if not node.args:
        return node
    if node.is_Pow and node.base.is_Pow and node.exp.is_Integer:
        return _power(_evaluate(node.base.base), _evaluate(node.base.exp) * node.exp)
    parts = [_evaluate(part) for part in node.args]
    if node.func is sympy.exp:
        return _power(sympy.E, parts[0])
    if node.is_Pow:
        return _power(*parts)
    if node.func in (sympy.factorial, sympy.gamma) and parts[0].is_Integer and parts[0] > 5000:
        count = parts[0]
        if node.func is sympy.gamma:
            count -= 1
        kept = 0
        if count < 10**30:
            kept = _remainder(count)
        return _HUGE(count - kept) * sympy.rf(count - kept + 1, kept)
    return node.func(*parts).doit(deep=False)


def _remainder(count: Any) -> Any:
    """Returns the part of a huge exponent or factorial that is multiplied out, so that 2*2^n matches 2^(n+1)."""
    return (count + 498) % 997 - 498


def _power(base: Any, exponent: Any) -> Any:
    if base.is_negative and exponent.is_Rational and exponent.q % 2 == 1 and exponent.q > 1:
        return (-1) ** (exponent.p % 2) * _power(-base, exponent)  # The real root, where SymPy takes a complex one.
    bits = 100
    if base.is_Rational:
        bits = max(abs(base.p), base.q).bit_length()
    if not exponent.has(_HUGE) and not (exponent.is_number and abs(exponent.evalf()) * bits > _MAX_BITS):
        return base**exponent
    if not base.is_Rational or base == 0:
        return _HUGE(base, exponent)
    # By prime factors, 4^n meets 2^(2n).
    product = sympy.S.One
    for prime, count in sympy.factorrat(base, limit=1000).items():
        total = sympy.expand(count * exponent)
        remainder = _remainder(total.as_coeff_Add()[0])
        if prime == -1:
            product *= sympy.S(prime) ** total
        elif total == remainder:
            product *= sympy.S(prime) ** remainder
        else:
            product *= _HUGE(prime, total - remainder) * sympy.S(prime) ** remainder
    return product


def _relation_chain(text: str) -> list[Any]:
    """Parses a maths answer such as "1 < x < 2" into SymPy relations. Returns none if it is not a relation."""
    sides = split(text, _RELATION)
    if len(sides) == 1 or bracketed(sides[-1]) or re.search(r"\\(?:cup|setminus|mathbb)", text):
        return []
    values = [_parse_expression(quantity(side).value) for side in sides]
    signs = re.findall(_RELATION, text)
    relations = []
    for index, sign in enumerate(signs):
        difference = values[index] - values[index + 1]
        relations.append(_RELATIONS[sign](difference, 0, evaluate=False))
    return relations


def _covers(chains: list[list[Any]], others: list[list[Any]]) -> bool:
    """Whether each equation or chain of inequalities in one maths answer has an equivalent in the other answer."""
    return all(_has_equivalent(chain, others) for chain in chains)


def _has_equivalent(chain: list[Any], others: list[list[Any]]) -> bool:
    for other in others:
        if len(chain) != len(other):
            continue
        if all(map(_same_relation, chain, other)) or all(map(_same_relation, chain, reversed(other))):
            return True
    return False


def _same_relation(first: Any, second: Any) -> bool:
    """Whether two SymPy equations or inequalities are the same up to a constant factor."""
    ratio = sympy.simplify(first.lhs / second.lhs)
    if not (ratio.is_number and ratio.is_finite and ratio != 0 and first.free_symbols):
        return False
    if ratio.is_negative:
        second = second.reversed
    return bool(first.rel_op == second.rel_op)


def _real_set(items: tuple[str, ...]) -> Any:
    pieces = []
    for item in items:
        for part in split(item, r"\\cup"):
            pieces.append(_parse_set(part))
    union = sympy.Union(*pieces)
    # "x>1, x<4" can only mean both at once: either alone would allow everything.
    if union == sympy.S.Reals and len(items) > 1:
        return sympy.Intersection(*pieces)
    return union


def _parse_set(text: str) -> Any:
    relations = _relation_chain(text)
    if relations:
        return sympy.Intersection(*(relation.as_set() for relation in relations))
    text, *removed = split(split(text, "=")[-1], r"\\setminus")
    if removed:
        return _parse_set(text) - sympy.Union(*map(_parse_set, removed))
    if re.fullmatch(r"\\mathbb ?\{?R\}?", text):
        return sympy.S.Reals
    brackets, entries = bracketed(text) or Bracketed("{}", [text])
    if brackets == "{}":
        return sympy.FiniteSet(*map(_parse_expression, entries))
    low, high = map(_parse_expression, entries)
    interval = sympy.Interval(low, high, brackets[0] == "(", brackets[1] == ")")
    if interval.is_empty:
        raise ValueError("this is a point, and no interval")
    return interval
