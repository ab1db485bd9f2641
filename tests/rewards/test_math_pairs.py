"""Model-labelled pairs, by kind. Each line is `gold | answer`; `+` marks a right answer and `-` a wrong one."""

import json
import subprocess
import sys

import pytest

from surefoot.groups import Score
from surefoot.rewards.maths import grade

BOXED = r"""
# region
- x=\{1,2\} | 1<x<2
- 1<x<2 | x=\{1,2\}
- \{1,2\} | 1<x<2
- \{1,2\} | (1,2)
- (1,2) | \{1,2\}
- [1,2] | \{1,2\}
- 1,2 | 1<x<2
- 1,2 | 1\le x\le 2
- x=1, x=2 | x\in(1,2)
- x\in\{1,2\} | x\in(1,2)
- x\in(1,2) | x\in\{1,2\}
- x\in(1,2) | x=1, x=2
- x\in(1,2) | 1, 2
- 1<x<2 | 1, 2
- 1<x<2 | x=1 \text{ or } x=2
- x=\pm2 | -2<x<2
- -2<x<2 | \pm 2
- -2\le x\le2 | \pm 2
- \{1,2,3\} | 1\le x\le 3
- \{1\}\cup\{2\} | (1,2)
- (1,2)\cup(3,4) | \{1,2\}\cup\{3,4\}
- (1,2)\cup(3,4) | \{1,2,3,4\}
- x>1 | \{1,\infty\}
- x>1 | x=1
- x\ge1 | 1
- x\ne1 | 1
- 1<x<2 | 1\le x<2
- 1<x<2 | (2,1)
- 1<x<2 | 1<y<2.0000001
- x<1 \text{ or } x>2 | 1<x<2
- 1<x<2 | x>1 \text{ or } x<2
- (3,2) | 5<x<4
- \emptyset | (3,2)
- (3,2) | \{\}\cup\{\}
- x=1, y=2 | 1<x<2
- x=1, y=2 | \{1\}\cup\{2\}
- x=1, y=2 | [1,2]
- (1,2) | 1<x<2, y>3
- x>1, y>2 | x>1
- x>1 | x>1, y>2
- 5 | x\ge5
- (1,2,3) | \{1,2,3\}
- x=1, y=2 | \{1,2\}
+ 1<x<2 | (1,2)
+ 1<x<2 | x>1 \text{ and } x<2
+ 1<x<2 | x>1, x<2
+ 1<x<5 | x>1 \text{ and } x<5 \text{ and } x>0
+ (1,2) | 1<x<2
+ \{1,2\} | \{1\}\cup\{2\}
+ x\ne1 | (-\infty,1)\cup(1,\infty)
+ x\ne1, x\ne 2 | \mathbb{R}\setminus\{1,2\}
- \mathbb{R} | x\ne1, x\ne 2
+ \{0\}\cup(1,2) | x=0 \text{ or } 1<x<2
+ [\frac12,\sqrt2) | 0.5\le x<\sqrt{2}
+ x<1 \text{ or } x>2 | x>2, x<1
+ x<1 \text{ or } x>2 | (-\infty,1)\cup(2,\infty)
+ x<a \text{ or } x>b | x>b \text{ or } x<a
# series
+ 2 | \sum_{n=0}^{\infty}\frac{1}{2^n}
# fraction
+ \frac{5}{16} | 0.3125
+ \frac{7}{4} | 1\frac{3}{4}
+ \frac{7}{4} | 1 3/4
+ -\frac{7}{4} | -1\tfrac34
+ \frac{2}{9} | \dfrac{4}{18}
+ -\frac{3}{11} | \frac{3}{-11}
+ \frac{1}{7} | 0.142857
+ \frac{1}{6} | 0.1\overline{6}
+ 0.75 | ¾
+ \frac{3}{5} | 3:5
+ 25 | 025
+ 6 | 6.000
- \frac{11}{2} | 1 1/2
- \frac{1}{7} | 0.14
- \frac{1}{7} | 0.142858
- 1 | 0.9999999
- \frac{4}{9} | \frac{4}{-9}
- \frac{1}{0} | \frac{2}{0}
# tiny_value
+ 3\times10^{-8} | 3*10^-8
+ 10^{-12} | 0.000000000001
+ 2.5\times10^{-9} | 2.5e-9
+ \frac{1}{2^{90}} | 2^{-90}
+ \frac{1}{30!} | \frac{31}{31!}
+ \frac{\sqrt2}{10^{40}} | \frac{2}{\sqrt2\cdot10^{40}}
- 0.0000003 | 0.0000004
- 0 | 10^{-400}
- 0 | 0.0000001
- 2^{-80} | 2^{-81}
- e^{-100} | e^{-101}
- \pi | \pi+10^{-200}
- 6.6\times10^{-34} | 6.7\times10^{-34}
- 10^{-40}x | 10^{-41}x
- (1,10^{-20}) | (1,0)
- x>10^{-30} | (0,\infty)
- x>10^{-300}\pi | (10^{-301}\pi,\infty)
# big_integer
+ 18446744073709551616 | 2^{64}
+ 2432902008176640000 | 20!
+ 12345678901234567890 | 12,345,678,901,234,567,890
+ 100891344545564193334812497256 | \binom{100}{50}
- 18446744073709551617 | 2^{64}
- 100000000000000000001 | 100000000000000000000.0
- 100000000000000000001 | 1.0\times10^{20}
- 10^{50} | 10^{50}+1
# expression
+ \log_2 3 | \frac{\ln3}{\ln2}
+ 2 | \lg 100
+ 10 | \binom52
+ 10 | C_5^2
+ 3\sqrt{2} | \sqrt{18}
+ 3\sqrt{2} | 3√2
+ \sqrt2+1 | \frac{1}{\sqrt2-1}
+ \sqrt{3+2\sqrt2} | 1+\sqrt2
+ a^2-b^2 | (a-b)(a+b)
+ 1-\frac{2}{\mathrm{e}} | 1-2e^{-1}
+ 2\mathrm{i} | (1+i)^2
+ 2e-1 | -1+2\mathrm{e}
+ \ln 8 | 3\ln 2
+ 3 | \log_2(8)
+ \sin 2x | 2\sin x\cos x
+ \frac{\pi}{4} | π/4
+ \frac{1}{2} | \sin 30^\circ
+ 12 | 3(4)
+ 2 | \sqrt[3]{8}
+ -2 | \sqrt[3]{-8}
+ x^2+1 | x²+1
+ \frac{\sqrt5}{2} | \frac{\sqrt{5}}{2}\approx1.118
+ \infty | +\infty
+ 55 | \sum_{k=1}^{10} k
+ 6 | \gcd(12,18)
+ \frac{n(n+1)}{2} | \frac{n^2+n}{2}
+ 1011_2 | 1011_{2}
- 7 | 3(4)
- 3 | 1 2
- 2 | 2 c
- 5 | 5m
- 3 | 3\mathrm{i}
- x | |x|
- x+1 | y+1
- \pi | 3.14
- \infty | -\infty
- 1011_2 | 1011_3
- 4 | 4+\text{something}
- 2 | 2 \sin x
- 2 | 2 abc
# interval
+ (-\infty,\infty) | \text{all real numbers}
+ (0,1)\cup(4,5) | (0,1) U (4,5)
+ (-3,4] | \left( -3, 4 \right]
+ (-3,4] | -3<x\le4
+ 1\le t<6 | [1,6)
+ x<-2 \text{ or } x>3 | (-\infty,-2)\cup(3,+\infty)
+ x\ne1 | (-\infty,1)\cup(1,\infty)
+ x\in[0,\frac12] | [0,0.5]
+ (1,4) | x>1 \text{ and } x<4
+ \{x\mid x\geq 2\} | [2,\infty)
+ \{x | -1<x<2\} | (-1,2)
+ \mathbb{R} | (-\infty,\infty)
+ a\leqslant 3 | 3\geq a
+ 2x>6 | x>3
+ [0,1]\cup\{3\} | \{3\}\cup[0,1]
+ \mathbb{R}\setminus\{0\} | x\neq0
- (-3,4] | (-3,4)
- (-3,4] | -3\le x\le4
- x<3 | x>3
- x<3 | y<3
- x<3 | 3
- (0,1)\cup(1,2) | (0,2)
- [2,100] | 2100
- (3,8) | 3, 8
- 3, 8 | (3,8)
# set
+ \{100,200\} | 200,100
+ \{1,2,\dots,9\} | \{1,2,\ldots,9\}
+ \{-1,0,\frac12\} | \left\{0.5,-1,0\right\}
+ \{4,6\} | 6, 4
+ \{(1,2),(3,4)\} | \{(3,4),(1,2)\}
+ \varnothing | \{\}
+ \emptyset | ∅
+ \emptyset | \text{no solution}
+ \{7\} | 7
+ \{\{1,2\},\{3\}\} | \{\{3\},\{2,1\}\}
- \{4,6\} | \{4,6,8\}
- \{(1,2),(3,4)\} | \{(2,1),(3,4)\}
- \varnothing | 0
- \{1,2\} | [1,2]
- \{\{1,2\},\{3\}\} | \{\{1\},\{2,3\}\}
# tuple
+ (2,-\frac34) | \left(2,-0.75\right)
+ (3,1,4) | 3, 1, 4
+ (3,1) | (x,y)=(3,1)
+ (3,1) | x=3, y=1
+ (3,1) | P(3,1)
+ \begin{pmatrix}1\\0.5\end{pmatrix} | \begin{bmatrix} 1 \\ \frac12 \end{bmatrix}
+ \begin{pmatrix}1&2\\3&4\end{pmatrix} | \frac12\begin{pmatrix}2&4\\6&8\end{pmatrix}
+ 1:2:3 | 1 : 2 : 3
- (3,1) | (1,3)
- (3,1,4) | 1, 3, 4
- (3,1,4) | \{3,1,4\}
- (3,1,4) | (3,1)
- (1,1) | 1
- \begin{pmatrix}1&2\\3&4\end{pmatrix} | \begin{pmatrix}1&3\\2&4\end{pmatrix}
- 1:2:3 | 1:3:2
# set_vs_relation
+ y=\{3,-3\} | y=\pm3
+ A=\{0,4\} | \{4,0\}
+ x\in\{5,6\} | x=6 \text{ or } x=5
- y=\{3,4\} | y=4
- y=\{3,4\} | y>2
- y=\{3,4\} | 3\le y\le4
- a-b=1 | a=\{1,2\}
- y=\{3,4\} | z=\{3,4\}
# equation
+ y=\frac12x+1 | x-2y+2=0
+ x^2+y^2=9 | 9-y^2=x^2
+ \frac{x^2}{4}+y^2=1 | x^2+4y^2=4
+ a=1, b=-4 | b=-4, a=1
+ a=1, b=-4 | \begin{cases}a=1\\b=-4\end{cases}
+ n=7 | 7
+ 7 | n=7
+ 7 | a+b=7
+ 7 | 3+4=7
+ f(x)=2x+1 | 1+2x
+ y=2x+1 | f(x)=2x+1
- y=4x+1 | y=4x-1
- x=3 | y=3
- 0 | 2x-y+1=0
- 0 | x-y=0
- x+y=3 | 3
- x^2=-1 | x^2=-4
- x=3 | x=x
- a=1, b=-4 | a=1
- a=1, b=-4 | -4, 1
# solution_list
+ n=1,4,9 | 9, 4, 1
+ x_1=2, x_2=-7 | x_1=-7, x_2=2
+ 2, -7 | x=-7 \text{ and } x=2
+ x=0或x=3 | 3, 0
+ 100, 200 | 200, 100
+ (1,2),(2,1) | (2,1) \text{ and } (1,2)
+ n=1,4,9 | n=1, 4, \text{ or } 9
- n=1,4,9 | n=1,4
- 2, -7 | -2, 7
- 2, 2, 3 | 2, 3
- 2, 2, 3 | 2, 3, 3
# plus_minus
+ \pm5 | 5, -5
+ 2\pm\sqrt3 | 2-\sqrt3, 2+\sqrt3
+ \frac{1\pm\sqrt5}{2} | \frac{1-\sqrt5}{2} \text{ or } \frac{1+\sqrt5}{2}
+ (\pm2,0) | (2,0),(-2,0)
+ x=\pm\frac12 | ±0.5
+ y=\pm\frac34x | 3x\pm4y=0
- 5 | \pm5
- 2\pm\sqrt3 | 2+\sqrt3
- \pm5 | \pm6
# unit
+ 48 | 48\text{ (cm)}
+ 48 | 48（元）
+ 48\text{ m}^2 | 48㎡
+ 90\text{ minutes} | 1\text{ hour }30\text{ minutes}
+ 63\text{ inches} | 5 feet 3 inches
+ 1.5\text{ hours} | 1小时30分钟
- 1 | 1\text{ hour }30\text{ minutes}
- 7 | 3\text{ cm }4\text{ cm}
- 48\text{ m} | 48㎝
+ 14 | 14\,\mathrm{m/s}
+ 14 | 14 \text{ apples}
+ 14 | \text{14 apples}
+ 14\text{ cm} | 14\text{ centimeters}
+ 2\text{ km} | 2000\text{ m}
+ 9\text{ m}^2 | 9\text{ square meters}
+ 60\text{ mph} | 60\text{ miles per hour}
+ \$7.50 | 7.5
+ 7.5 | \$7.50
+ 40^{\circ} | 40\text{ degrees}
+ 25 | 25^\circ\text{C}
+ 4\pi | 4\pi\text{ cm}^3
+ 3000000 | 3\text{ million}
+ 4 | 4^{\text{th}}
+ 30^\circ, 60^\circ | 60, 30
- 3 | 3\text{ million}
- 3\text{ kg} | 3\text{ g}
+ 8 | 8\,\Omega
+ 8 | 8℃
+ 8 | 8\text{ two-digit numbers}
- 3\text{ km} | 3\text{ N}
- 3\text{ m} | 3\text{ s}
- 3\text{ hours} | 3\text{ minutes}
- 9\text{ m}^2 | 9\text{ m}^3
- 20\text{ km/h} | 20\text{ m/s}
- \$40 | 40\text{ cents}
- 25^\circ\text{C} | 25^\circ\text{F}
- 5\text{ km east} | 5\text{ km west}
- 14\text{ cm} | 15\text{ cm}
# clock_time
+ 3:00 | 3\text{:}00
+ 7:45 | 07:45
+ 4:30\text{ p.m.} | 16:30
+ 4:30\text{ PM} | 4:30
+ 4:00 | 4\text{ pm}
- 4:30\text{ PM} | 4:30\text{ AM}
- 2:10 | 4:20
- 9:00 | 10:00
- 3:00 | 15:00
- 2:30 | \frac{1}{15}
# percent
+ 12.5\% | \frac18
+ 0.07 | 7\%
+ 60 | 60\%
+ 60\% | 60
+ 60\% | 60\text{ percent}
+ \frac13 | 33\frac13\%
- 0.07 | 0.07\%
- 7\% | 70\%
- 7\% | 0.7
- 0.07 | 7
# thousands
+ 1,250,000 | 1250000
+ 1250000 | 1\,250\,000
+ 8400.5 | 8,400.50
+ \$9,\!600 | 9{,}600
- 8400 | 8.400
- 400 | 8,400
- 84 | 8,4
# hedged
- 6 | 6, 7
- 7 | 6 \text{ or } 7
- 6 | 6\text{ or more}
- 6 | 6 \text{ (or 7)}
- 6 | 6 \text{ maybe } 7
- 6 | \text{not } 6
- 6 | \{5,6\}
- 6 | x=5=6
- B | \text{A or B}
+ \frac12 | 0.5 \text{ or } \frac12
# formatting
+ 33 | \text{Answer: }33
+ 33 | \text{thirty-three}
- 33 | \text{three thirty}
+ 33 | \mathbf{33}
+ 33 | \textbf{33}.
+ 33 | \displaystyle {33}
+ 33 | \boxed{33}
+ \text{(D)} | D
+ D | \textbf{(D) }17
+ 17 | \textbf{(D) }17
+ \text{Monday} | monday
- \text{(D)} | C
- \text{listen} | \text{silent}
- \text{odd} | \text{even}
# full_width
+ 128 | １２８
+ \frac34 | ３／４
+ (1,-2) | （１，－２）
+ 0.2 | ２０％
- 128 | １２９
- 7 | －７
"""

HUGE = r"""
# huge_power
- 5 | \binom{10^{9}}{5\cdot10^{8}}
+ 7^{7^{7^7}} | 7^{7^{823543}}
+ 2^{2^{100}} | 4^{2^{99}}
+ 10^{10^{10}} | 10^{10000000000}
+ 2^{10^{9}+1} | 2\cdot2^{10^9}
+ 3^{3^{3^{3^3}}}+1 | 1+3^{3^{3^{3^3}}}
+ (10^{9})! | 1000000000!
+ 1 | 1^{8^{8^{8^8}}}
+ 3^{400} | 9^{200}
+ 2^{2024} | 4^{1012}
+ 65536 | 2^{2^{2^2}}
+ 1000000 | \frac{1000000!}{999999!}
+ \{1,8^{8^{8^8}}\} | \{8^{8^{8^8}},1\}
+ 2^{2^{30}} | (2^{2^{29}})^2
- 5 | \gcd(8^{8^{8^8}},2)
- 5 | \sqrt[8^{8^{8^8}}]{2}
- 5 | 8^{8^{8^8}}
- 8^{8^{8^8}} | 8^{8^{8^7}}
- 8^{8^{8^8}} | 8^{8^{8^8}}+1
- 0 | 10^{-10^{10}}
- 5 | ((100!)!)!
- (10^{9})! | (10^{9}+1)!
- 5 | e^{e^{e^{e^{e^e}}}}
- 5 | (x+1)^{10^{9}}
- 5 | 1.5^{10^{12}}
- 5 | \binom{10^{12}}{10^{11}}
- 5 | \binom{1000000000000}{100000000000}
- 5 | x^{9^{9^9}}
- (1,2) | (1,8^{8^{8^8}})
- x>1 | x>8^{8^{8^8}}
- 5 | 1e999999999
"""


def pairs(table):
    for line in table.strip().splitlines():
        if line.startswith("#"):
            kind = line[2:]
            continue
        gold, _, answer = line[2:].rpartition(" | ")
        reply = rf"Therefore $\boxed{{{answer}}}$."
        yield {"gold": gold, "response": reply, "correct": line[0] == "+", "kind": kind}


def grade_under_limits(rows):
    """A regression here would otherwise take all the machine's memory."""
    script = (
        "import json, resource, sys\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))\n"
        "from surefoot.rewards.maths import grade\n"
        "scores = [grade(row['response'], row['gold']) for row in json.load(sys.stdin)]\n"
        "print(json.dumps([[score.value, score.status] for score in scores]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(rows), capture_output=True, text=True, timeout=60
    )
    assert done.stderr == ""
    scores = json.loads(done.stdout)
    return [(row, score) for row, score in zip(rows, scores, strict=True) if score != [row["correct"], "ok"]]


@pytest.mark.parametrize(
    "row",
    list(pairs(BOXED)),
    ids=lambda row: f"{row['kind']}: {row['gold']} | {row['response']}",
)
def test_pair(row):
    assert grade(row["response"], row["gold"]) == Score(float(row["correct"]))


def test_huge_numbers_are_decided_without_a_timeout():
    assert grade_under_limits(list(pairs(HUGE))) == []


def test_public_pairs(public_data):
    rows = [json.loads(line) for line in (public_data / "math_pairs.jsonl").read_text("utf-8").splitlines()]
    assert rows
    assert grade_under_limits(rows) == []
