import json
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from surefoot.groups import Score
from surefoot.replies import THINK
from surefoot.rewards.maths import check_gold, grade

# Model-labelled. Each line is `gold | reply`; `+` marks a right reply and `-` a wrong one.
REPLIES = r"""
# choice
+ C | Answer: C) plum
+ C | Answer: C
+ C | Answer: C. plum
+ C | Answer: (C) plum
+ C | Answer: C: plum
+ C | Answer: C - plum
+ C | Answer: C (plum)
+ C | Answer: [C]
+ C | Answer: C) 12
+ C | Answer: C) 12 or more
+ C | Answer: C) salt and pepper
+ C | Answer: C) 1, 2, 3
+ C | Answer: C) x > 3
+ C | Answer: C) x = 3
+ C | Answer: C) f(x)
+ C | Answer: C) Vitamin A
+ C | Answer: C) A and B
+ C | Answer: C) A plum
+ C | **Answer:** C) plum
+ C | **Answer**: **C) plum**
+ C | Answer:\nC) plum
+ C | The answer is C) plum.
+ C | The answer is C, plum.
+ C | The answer is C because 2 + 2 = 4.
+ C | The answer is option C.
+ C | The correct answer is: C. 42
+ C | The correct option is C.
+ C | The correct choice is (C) plum.
+ C | The answer is C. A plum has 3 seeds.
+ C | Option C is correct.
+ C | So C is the correct answer.
+ C | C) plum
+ C | C. plum
+ C | (C) plum
+ C | C)
+ C | c
+ C | Answer: c) plum
+ C | <answer>C) plum</answer>
+ C | \boxed{C) plum}
+ C | \boxed{\text{C) plum}}
+ C | \boxed{\text{(C) plum}}
+ C | \boxed{\text{C. } 1, 2}
+ C | \boxed{C: \text{plum}}
+ C | \boxed{\text{Option C}}
+ C | \boxed{\textbf{(C)}\ \frac{1}{(2)}}
+ C | \boxed{\mathrm{(C)}\ x>3}
+ C | 答案:C.李子
+ C | 答案是C、李子
+ C | 答案为C选项
+ C | A) apple is red. B) pear is 2 cm. Answer: C) plum
+ C | I like plums.\n\nC) plum
+ G | Answer: G) plum
+ J | The answer is (J).
+ I | The answer is (I) plum.
+ E | Answer: E) plum
+ A | Answer: A) plum
+ (C) | Answer: C) plum
+ \text{(C)} | Answer: C) plum
+ C) plum | Answer: C
+ (C) plum | \boxed{C}
+ C) plum | Answer: C) plum
+ C. 12 | \boxed{12}
+ 12 | Answer: C) 12
+ plum | Answer: C) plum
+ A, C | Answer: A and C
+ AC | \boxed{AC}
- B | Answer: C) plum
- C | Answer: C) plum or D) pear
- C | Answer: C) plum, D) pear
- C | Answer: (C) plum (D) pear
- C | Answer: C. plum D. pear
- C | \boxed{C) plum D) pear}
- C | \boxed{\text{C. plum or D}}
- C | Answer: C or D
- C | Answer: C, D
- C | Answer: C/D
- C | Answer: C) plum\nD) pear
- C | A) apple\nB) pear\nC) plum
- A | A) apple\nB) pear\nC) plum
- C | The answer is not C.
- A | The answer is A plum.
- A | Answer: A lot of them.
- I | Answer: I think it is B.
- A | Answer: C) Vitamin A
- C | \boxed{C + 1}
- C | \boxed{C - 1}
- C | \boxed{C(5,2)}
- C | Answer: C) plum. Wait, the answer is D) pear.
- C) plum | Answer: D) plum
- C) plum | Answer: D
- 12 | Answer: C) 12 or D) 13
+ C | Answer: C) Vitamin D. It is made in the skin.
+ C | The answer is C. A) is wrong.
+ a | \boxed{(a)}
- a | \boxed{(a)+b}
- a | \boxed{(a)(b+c)}
- a | \boxed{(a)^{10}}
- a | \boxed{(a)b}
- C | \boxed{C}, \boxed{D}
- C | \boxed{C} or \boxed{D}
- C | Answer: C and D
- C | Answer: (C) and (D)
- C | Answer: C, D.
- C | 答案是C或D
- C | Either B or C is correct.
- C | Neither B nor C is correct.
- C | I doubt that C is correct. It is B.
# multi_boxed
+ 14 | I got \boxed{12} and then found an error, giving \boxed{14}.
+ 14 | At first \boxed{13}. Wait, one case was missing, so \boxed{14}.
+ 14 | $\boxed{14}$ $\boxed{14}$ $\boxed{14}$
+ -1, 5 | $x=\boxed{5}$ or $x=\boxed{-1}$
+ (2,9) | So $a=\boxed{2}$ and $b=\boxed{9}$.
+ x=2, y=9 | We get $y=\boxed{9}$, $x=\boxed{2}$.
+ 30 | The width is \boxed{5}.\n\nMultiplying by the height gives the area \boxed{30}.
+ 14 | I get \boxed{13}. That was a slip; the final answer is 14.
+ 14 | \boxed{14}\n\nThe final answer is $14$. I hope it is correct.
- 13 | I get \boxed{13}. That was a slip; the final answer is 14.
+ 14 | \boxed{12}. Hmm, I recount and get \boxed{14}.
- 1414 | \boxed{14}\boxed{14}
- 13, 14 | At first \boxed{13}, but actually \boxed{14}.
# hedged
- 5 | It may be 4, or it may be 5.
- 4 | The answer is 4 to 5.
- 5 | 答案可能是4，也可能是5。
- 8 | 3 + 4 = 7 or 3 + 5 = 8
- 3 | \boxed{1} \boxed{2} \boxed{3}
- 3 | It is either $\boxed{2}$ or $\boxed{3}$.
- 2 | It is $\boxed{2}$ or maybe 3.
- 2 | The answer is 2 or 3.
- 3 | The answer is 2 or 3.
- 3 | She has 2 apples or 3 apples.
- 4 | It could be 1, 2, 3, 4.
- 3 | The answer is not 3.
- 3 | 答案是2或3。
# formatting
+ 18 | So she has 18 apples.
+ 18 | She makes 9 * 2 = $18 every day.
+ 18 | It costs $5 and then $13, so she pays $18.
+ 18 | The answer is 18, because 3 boxes hold 6 each.
+ 18 | The answer is 18.\nCheck: 18 / 3 = 6.
+ 18 | The answer is 3 * 6 = 18 eggs.
+ 18 | Answer: 3 * 3 = 9 pairs.\nThen 9 * 2 = 18 socks.
+ 18 | **Answer:** 18
+ 18 | 3 times 6\n#### 18
+ 18 | #### 1. Multiply\nThree sixes make 18.
+ 18 | 18
+ 18 | <answer> 18 </answer> That took 3 steps.
+ 18 | <answer>She has 18 apples.</answer>
+ 18 | <think>Perhaps \boxed{17}.</think>It is 18.
+ 18 | Thus $\boxed 18$.
+ 1200 | He earns $1,200.00 in total.
+ -4 | The temperature falls to -4 degrees.
+ 0.35 | The chance is $\boxed{35}\%$.
+ 0.35 | The chance is 35%.
+ \frac{3}{4} | The probability is 3/4.
+ 2\sqrt{3} | The side is $2\sqrt{3}$ units long.
+ 2\sqrt{3} | The answer is 2\sqrt{3} units.
+ x^2-1 | Expanding, we get \(x^2 - 1\).
+ x^2-1 | Final answer:\n\[\nx^2 - 1\n\]
+ (1,2) | The answer is (1, 2).
+ C | The answer is (C).
+ 9:15 | They arrive at 9:15 am.
- 18 | She has 18 apples and eats 2, leaving 16.
- 18 | The answer is 180.
- 18 | The answer is 0.18.
- 18 | The answer is -18.
- 4 | The probability is 3/4.
- 2 | The answer is 2x.
+ 5 | The answer is 5!
- 5 | The answer is $5!$.
+ 58 | The answer is: *58*
+ 58 | The answer is 58 (since 42 + 16).
+ 118000 | The proceeds are $118 000.
- 5\text{ km} | He walks 5 miles.
# small_model
+ #### 7 | She has 7 apples left.
+ #### 7 | 3 + 4 = 7
+ 7 | 3 x 2 + 1 = 7
+ 14 | 3 + 4 = 7, 7 * 2 = 14
+ 14 | First 3 + 4 = 7 and 7 * 2 = 14.
+ 14 | So she has (3 + 4) * 2 = 14 apples.
+ 50 | 25% of 200 = 50
+ 7 | 3+4=<<3+4=7>>7
+ 7 | After 2 days, 7 apples are left.
+ 7 | The answer is seven.
+ 8 | It grows 5 + 3 = 8 limbs after 15 days.
+ 120 | He makes 60*2=$120 in 2 weeks.
+ 24 | He has 5 + 3 = 8 bags for a total of 24 apples.
+ 24 | He has 5 + 3 = 8 bags of 3, so 24 apples.
+ 10 | Ten were men, as 25 x .4 = 10
- 15 | It grows 5 + 3 = 8 limbs after 15 days.
+ 7 | #### **7**
+ 5 | 2 + 3 = 5 😊
- 3 | 3 + 4 = 7
- 7 | 3 + 4 = 8
- 7 | 3 + 4 = 7, 7 * 2 = 14
- 2 | After 2 days, 7 apples are left.
# no_answer
- 0 | I cannot solve this.
- 0 | \boxed{ }
- 7 | 7 is a guess: \boxed{}
- 7 | \boxed{7
- 7 | \boxed{7} was wrong, so \boxed{
- 7 | <think>It is \boxed{7}
- 7 | <think>It is \boxed{7}</think>
- 7 | It is 7. <answer></answer>
# chinese
+ 120 | 答案是一百二十。
+ 120 | 答案是一百二。
+ 20305 | 答案是两万零三百零五。
+ -3.5 | 答案是负三点五。
+ \frac23 | 答案是三分之二。
+ 0.35 | 答案是百分之三十五。
+ 15 | 答案是十五个。
- 3 | 答案是三角形。
+ 15 | 先算出12，再加3，所以答案是15。
+ 15 | 因此一共有15个苹果。
+ 15 | 答案：１５
+ 15 | 答案为15，因为3×5=15，共用了2步。
+ 15 | 面积为 \boxed{15\text{平方厘米}}
+ 15 | \boxed{15个}
+ 15 | 答案是十五。
+ B | 故选B。
+ 30000 | 总共是3万元。
+ 2, 3 | 方程的根为 \boxed{2} 和 \boxed{3}。
+ \frac12 | 所以概率是$\frac{1}{2}$。
+ 5\text{ km} | 答案是5千米。
- 12 | 先算出12，再加3，所以答案是15。
- 3 | 总共是3万元。
- 5\text{ km} | 答案是5厘米。
"""


@pytest.mark.parametrize("line", [line for line in REPLIES.strip().splitlines() if line[0] != "#"])
def test_finds_the_final_answer(line):
    gold, _, reply = line[2:].partition(" | ")
    assert grade(THINK.parse(reply.replace(r"\n", "\n")).answer, gold) == Score(float(line[0] == "+"))


def read_rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (0, "0", "1"),
        (0.0, "0", "0.1"),
        (1e-9, "10^{-9}", "0"),
        (0.1 + 0.2, "0.3", "0.31"),
        (10**30, "10^{30}", "10^{30}+1"),
        (np.int64(4), "4", "5"),
        (np.array(["4", "four"]), "4", "5"),
        (["1/2", 3], "3", "1/2, 3"),
        (["", "3"], "3", ""),
        ('["204"]', "204", "205"),
        ("[204]", "204", "205"),
        (json.dumps([r"\frac{1}{2}", "7"]), "0.5", "2"),
        ("[2,7]", r"2\le x\le7", "2"),
        ("Half of 2,400 is 1,200.\n#### 1,200", "1200", "2400"),
        (r"Since $2+3=5$, the sum is $\boxed{\frac{5}{2}}$, less than 3.", "2.5", "3"),
        (r"$\frac{1}{4}$", "0.25", "4"),
        (r"n \equiv 1 \pmod 4", r"n\equiv1\pmod4", "1"),
    ],
)
def test_gold_shapes(gold, right, wrong):
    assert check_gold(gold) is None
    assert grade(rf"\boxed{{{right}}}", gold) == Score(1.0)
    assert grade(rf"\boxed{{{wrong}}}", gold) == Score(0.0)


@pytest.mark.parametrize(
    "gold",
    [
        None,
        "",
        " ",
        [],
        [""],
        "[]",
        '[""]',
        float("nan"),
        {"a": 1},
        "???",
        "$$",
        r"\boxed{}",
        r"\text{}",
        r"\frac{1}{",
        r"\frac{1}",
        "x=",
        "3+",
        r"\sqrt{2}+",
        r"\frac{1}{}",
        "(1,2",
        r"\begin{pmatrix}1",
        "N/A",
        "Some working.\n#### ",
        "word " * 30,
    ],
)
def test_unreadable_gold_is_reported(gold):
    reason = check_gold(gold)
    assert reason
    assert grade(r"\boxed{1}", gold) == Score(None, "error", reason, excused=True)


@pytest.mark.parametrize(
    "filler",
    [
        "Let me think. ",
        "1",
        "1 ",
        "1+",
        "1,",
        "$",
        "{",
        "(",
        " ",
        "\n",
        r"\boxed{",
        r"\boxed{1} ",
        r"\(",
        "answer is ",
        "#### ",
        r"\frac{",
        "a",
        r"\text{",
        "$a",
        "1=",
        "<<",
        "十",
    ],
)
def test_200_kb_replies_are_quick(filler):
    junk = filler * (200_000 // len(filler))
    grade(r"\boxed{x}", "y")  # Loads SymPy.
    start = time.process_time()
    assert grade(junk + "\nSo the result is \\boxed{42}.", "42") == Score(1.0)
    for reply in (junk, rf"\boxed{{{junk}}}", rf"\boxed{{7}}{junk}\boxed{{8}}", f"The answer is {junk}"):
        assert grade(reply, "42") == Score(0.0)
    assert time.process_time() - start < 2


@pytest.mark.parametrize("name", [r"\text{mark}(2)", "f'(2)", r"\variable{mark}(2)"])
def test_a_series_cannot_carry_text_into_the_python_that_sympy_writes(name, monkeypatch):
    grade(r"\boxed{x}", "y")  # Loads SymPy.
    written = []
    monkeypatch.setattr(sys.modules["sympy.core.evalf"], "lambdify", lambda *terms: written.append(terms))
    assert grade(rf"\boxed{{\sum_{{n=1}}^{{\infty}}\frac{{1}}{{n^3+{name}}}}}", "5") == Score(0.0)
    assert not written


def test_works_off_the_main_thread():
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda n: grade(rf"\boxed{{(t+{n})^2}}", "t^2+4t+4").value, range(4)))
    assert scores == [0, 0, 1, 0]


def test_slow_comparison_times_out_and_leaves_no_timer(monkeypatch):
    monkeypatch.setattr("surefoot.rewards.maths.algebra.CPU_SECONDS", 0.05)
    handler = signal.getsignal(signal.SIGVTALRM)
    score = grade(r"\boxed{\sum_{k=1}^{900000} \frac{k!}{k^k+1}}", "5")
    assert (score.value, score.status) == (0.0, "timeout")
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert signal.getsignal(signal.SIGVTALRM) == handler


def test_plain_numbers_need_no_sympy_and_nonsense_is_quiet():
    script = r"""
import sys
from surefoot.rewards.maths import check_gold, grade
assert grade("So she has 18 apples.", "#### 18").value == 1 and grade(r"\boxed{\frac12}", 3).value == 0
assert check_gold(r"\sqrt{2}") is None
assert not {"sympy", "math_verify", "torch"} & set(sys.modules)
for answer in [r"x=\{1,2\}+1", r"\{1\}+(2,3)", r"\int", "@", r"(1<2)^2", r"\sin(1,2)", r"x+\{1\}=3", r"\sqrt{x=1}"]:
    for gold in ["x+y=3", r"x\le 2", "5"]:
        assert grade(rf"\boxed{{{answer}}}", gold).value == 0
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_math500_solutions_match_their_answers(public_data):
    rows = read_rows(public_data / "math500/test.jsonl")
    assert len(rows) == 500
    assert [row["unique_id"] for row in rows if grade(row["solution"], row["answer"]) != Score(1.0)] == []


def test_math500_solutions_match_no_other_answer(public_data):
    rows = read_rows(public_data / "math500/test.jsonl")
    sampler = random.Random(0)
    for _ in range(1000):
        one, other = sampler.sample(rows, 2)
        if grade(one["solution"], other["answer"]) != Score(0.0):
            # The same number, at most with a unit or in another spelling.
            digits = [[digit for digit in row["answer"] if digit in "-0123456789"] for row in (one, other)]
            assert digits[0] == digits[1], (one["answer"], other["answer"])


def test_gsm8k_solutions_match_their_answers(public_data):
    for row in read_rows(public_data / "gsm8k/test.jsonl"):
        assert grade(row["answer"], row["answer"]) == Score(1.0)
        assert grade(row["answer"] + "1", row["answer"]) == Score(0.0)
