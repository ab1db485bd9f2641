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

from surefoot.rewards.maths.notation import bracketed, plain_number, quantity, split

CPU_SECONDS = 3.0
_MAX_BITS = 100_000
_HUGE = sympy.Function("huge", positive=True)  # Stands for a number too large to write out.
_RELATIONS = {"=": sympy.Eq, "<": sympy.Lt, ">": sympy.Gt, r"\le": sympy.Le, r"\ge": sympy.Ge, r"\ne": sympy.Ne}
_RELATION = r"[=<>]|\\(?:le|ge|ne)(?![a-z])"
_LARGE_BINOMIAL = re.compile(r"\\[dt]?binom\{(\d{5,}|[^{}^]*\^(?:\{\d+\}|\d))\}\{((?:[^{}]|\{\d+\})+)\}")
# Units are gone by now, and math-verify would take the last letter of "2 c" for one.
_LATEX = LatexExtractionConfig(normalization_config=LatexNormalizationConfig(malformed_operators=True, nits=True))

logging.getLogger("math_verify").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"(sympy|mpmath|math_verify|latex2sympy2_extended)\b")


def _contained(compare: Callable[..., bool]) -> Callable[..., bool]:
    """Whatever SymPy raises means "different". Running out of time raises TimeoutError."""

    def expire(*_: object) -> None:
        raise TimeoutException  # A BaseException, so it passes through the libraries' own handlers.

    def contained(*arguments: Any) -> bool:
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

    return lru_cache(maxsize=1024)(contained)  # A group's answers repeat.


@_contained
def same_expression(gold_text: str, answer_text: str, scale: Fraction, tolerance: Fraction) -> bool:
    return _equal(_read(gold_text), _read(answer_text) * sympy.Rational(scale), tolerance)


def _equal(gold: Any, answer: Any, tolerance: Fraction = Fraction(0)) -> bool:
    if gold.has(sympy.nan, sympy.zoo) or gold == answer:
        return not gold.has(sympy.nan, sympy.zoo)
    difference = gold - answer
    if difference.is_Matrix:
        return bool(sympy.simplify(difference).is_zero_matrix)
    if difference.has(_HUGE):
        return bool(sympy.expand(difference) == 0)
    symbols = sorted(difference.free_symbols, key=str)
    sample = difference.subs({symbol: sympy.Rational(7 + 3 * n, 11) for n, symbol in enumerate(symbols)})
    rough, fine = abs(sample.evalf(30, maxn=200)), abs(sample.evalf(60, maxn=400))
    if rough.is_Number and fine.is_Number and fine.is_finite:
        # A real difference, however tiny, stays put as precision grows. Rounding noise shrinks.
        if fine > sympy.Rational(tolerance) and fine > rough / 2 > fine / 4:
            return False
        if not symbols:
            return True
    return _verified(gold, answer)


@_contained
def same_region(golds: tuple[str, ...], answers: tuple[str, ...]) -> bool:
    """Whether two lists of equations, inequalities or intervals allow the same values."""
    gold, answer = ([_links(item) for item in items] for items in (golds, answers))
    if all(gold) and all(answer):
        if _covers(gold, answer) and _covers(answer, gold):
            return True
        links = [link for item in gold + answer for link in item]
        if len(sympy.Tuple(*links).free_symbols) > 1 or all(link.rel_op == "==" for link in links):
            return False
    regions = _real_set(golds), _real_set(answers)
    if regions[0] == regions[1]:
        return True
    # math-verify checks the shape, but rounds end points.
    return _verified(*regions) and all(map(_equal, *(sorted(region.boundary) for region in regions)))


def _verified(gold: Any, answer: Any) -> bool:
    # With raise_on_error our timeout gets through. The default precision would round small differences to 0.
    return bool(verify(gold, answer, numeric_precision=100, timeout_seconds=None, raise_on_error=True))


@lru_cache(maxsize=1024)
def _read(text: str) -> Any:
    if "e" not in text and (number := plain_number(text)) is not None:
        return sympy.Rational(number)
    text = re.sub(r"(?<![_^\d])(\d+|\)) ?(?=\()", r"\1\\cdot", text)  # math-verify reads "2(3)" as 2+3.
    text = _LARGE_BINOMIAL.sub(r"\\frac{(\1)!}{(\2)!\\cdot(\1-(\2))!}", text)  # The parser would multiply it out.
    if re.search(r"\\(?:gcd|lcm|[dt]?binom|sqrt\[|\{).*(?:\^\{?\d+){2}", text):
        raise ValueError("the parser would evaluate a power tower here")
    text = re.sub(r"(?<![\\a-z])pi\b", r"\\pi", text)
    return _evaluate(parse(f"$${text}$$", [_LATEX], "no_fallback", "first_match", 0, raise_on_error=True)[0])


def _evaluate(node: Any) -> Any:
    """Evaluate from the leaves up, exactly, but never write out a huge number."""
    if node.is_Matrix and hasattr(node, "applyfunc") and not node.is_MatrixExpr:
        return node.applyfunc(_evaluate)
    if node.is_Float:
        return sympy.Rational(str(node))
    if node.is_Symbol:
        return sympy.I if node.name == "i" else sympy.Symbol(node.name, real=True)
    if not node.args:
        return node
    if node.is_Pow and node.base.is_Pow and node.exp.is_Integer:
        return _power(_evaluate(node.base.base), _evaluate(node.base.exp) * node.exp)
    parts = [_evaluate(part) for part in node.args]
    if node.is_Pow or node.func is sympy.exp:
        return _power(*[sympy.E, *parts][-2:])
    if node.func in (sympy.factorial, sympy.gamma) and parts[0].is_Integer and parts[0] > 5000:
        count = parts[0] - int(node.func is sympy.gamma)
        kept = _remainder(count) if count < 10**30 else 0
        return _HUGE(count - kept) * sympy.rf(count - kept + 1, kept)
    return node.func(*parts).doit(deep=False)


def _remainder(count: Any) -> Any:
    """The part of a huge exponent or factorial that is multiplied out, so that 2*2^n meets 2^(n+1)."""
    return (count + 498) % 997 - 498


def _power(base: Any, exponent: Any) -> Any:
    if base.is_negative and exponent.is_Rational and exponent.q % 2 == 1 < exponent.q:
        return (-1) ** (exponent.p % 2) * _power(-base, exponent)  # The real root, where SymPy takes a complex one.
    bits = max(abs(base.p), base.q).bit_length() if base.is_Rational else 100
    if not exponent.has(_HUGE) and not (exponent.is_number and abs(exponent.evalf()) * bits > _MAX_BITS):
        return base**exponent
    if not base.is_Rational or base == 0:
        return _HUGE(base, exponent)
    # By prime factors, 4^n meets 2^(2n).
    product = sympy.S.One
    for prime, count in sympy.factorrat(base, limit=1000).items():
        total = sympy.expand(count * exponent)
        remainder = _remainder(total.as_coeff_Add()[0])
        large = _HUGE(prime, total - remainder) if total != remainder else 1
        product *= sympy.S(prime) ** total if prime == -1 else large * sympy.S(prime) ** remainder
    return product


def _links(text: str) -> list[Any]:
    """A chain such as "1 < x < 2", one relation at a time. Empty if the text is no relation."""
    sides = split(text, _RELATION)
    if len(sides) == 1 or bracketed(sides[-1]) or re.search(r"\\(?:cup|setminus|mathbb)", text):
        return []
    values, signs = [_read(quantity(side).value) for side in sides], re.findall(_RELATION, text)
    return [_RELATIONS[sign](values[n] - values[n + 1], 0, evaluate=False) for n, sign in enumerate(signs)]


def _covers(chains: list[list[Any]], others: list[list[Any]]) -> bool:
    def same_link(one: Any, other: Any) -> bool:
        ratio = sympy.simplify(one.lhs / other.lhs)
        if not (ratio.is_number and ratio.is_finite and ratio != 0 and one.free_symbols):
            return False
        return bool(one.rel_op == (other.reversed if ratio.is_negative else other).rel_op)

    def same_chain(one: list[Any], other: list[Any]) -> bool:
        return len(one) == len(other) and any(all(map(same_link, one, order)) for order in (other, other[::-1]))

    return all(any(same_chain(chain, other) for other in others) for chain in chains)


def _real_set(items: tuple[str, ...]) -> Any:
    pieces = [_piece(part) for item in items for part in split(item, r"\\cup")]
    union = sympy.Union(*pieces)
    # "x>1, x<4" can only mean both at once: either alone would allow everything.
    return sympy.Intersection(*pieces) if union == sympy.S.Reals and len(items) > 1 else union


def _piece(text: str) -> Any:
    if links := _links(text):
        return sympy.Intersection(*(link.as_set() for link in links))
    text, *removed = split(split(text, "=")[-1], r"\\setminus")
    if removed:
        return _piece(text) - sympy.Union(*map(_piece, removed))
    if re.fullmatch(r"\\mathbb ?\{?R\}?", text):
        return sympy.S.Reals
    brackets, entries = bracketed(text) or ("{}", [text])
    if brackets == "{}":
        return sympy.FiniteSet(*map(_read, entries))
    low, high = map(_read, entries)
    return sympy.Interval(low, high, brackets[0] == "(", brackets[1] == ")")
