"""The words that a script would give its command. bash itself is the reference, on scripts that only print."""

import shutil
import subprocess
from pathlib import Path

import pytest

from surefoot import InputError
from surefoot.importers.shell import as_written, is_known, read_script

SCRIPTS = [
    'B=/b; A=${A:-"${B}/x y"}; show "$A" $A ${C:-${D:-${B}/z}} "${E:-\'q\'}"',
    """a=x; show "${F:-['$a', 'y']}" ${G:-'z'} ${N:-$((2 * 3))} "${M:-n$((4))}" """,
    'A=; show "${A-unset}" "${A:-empty}" "x${A:+_$A}" "${B:=set}" "$B" "x${B:+_${B}}"',
    'X=(a "b c")\nX+=(\n  d  # A comment.\n  +k.v=\'["e"]\'\n)\nshow "${X[@]}" ${X[1]} "${X[*]}" ${#X[@]} "${X[-1]}"',
    'E=(\n)\nS="a  b"; S+=" c"; show "${E[@]}" $S "$S" "" ${E[@]+"${E[@]}"}',
    "a=7; b=2; show $((a + b)) $(( (a + b) * 2 )) $(((a + $b) / 2)) $((-a / b)) $((a % b)) $((2 ** 10)) $((1 << 4))",
    "a=3; b=4; c=${c:-$(((a + b) * 2))}; show $c $(($c + ${b})) $((a > b ? a : b))",
    'N=2; if [ "$N" -gt 1 ] && { [ "$U" = x ] || [ -z "$U" ]; }; then A=1; elif true; then A=2; else A=3; fi; show $A',
    "for n in 1 2 3; do\nif [[ $n == 1 ]]; then A=a; elif [[ $n -le 2 && ! -n $U ]]; then A+=b; fi\ndone; show $A",
    "[ 1 -gt 2 ] && A=yes || A=no; test a != b && B=yes || B=no; ((2 > 1)) && C=y; ! false && D=y; show $A $B $C $D",
    "a=4; if ((a % 2 == 0 && (a > 9 || a < 5))); then A=yes; fi; show $A $(expr $a \\* 3)",
    "show a \\\n  `# A comment.` \\\n  b",
    'S=2; E="\\\n  a="[0.9,0.95]" \\\n  b=${S}"\nshow $E',
    'M=b2; case $M in a|c) A=1 ;; b*) A=2; B=3 ;; *) A=4 ;; esac; case "$U" in "") C=5 ;; esac; show $A $B $C',
    'P=Org/Model-7B.Chat; show ${P##*/} ${P%/*} ${P%%-*} ${P#*-} ${P,,} ${P//-/_} "${P/O/o}"',
    "P=a/b/c.sh; show $(basename $P) $(dirname $P)",
    "A='x,'\\\n'y'\nshow $A a\\ b \"c\\\"d\\$e\" 'f$A' k=['g','h'] \\\n  last",
    'run() { local size=$1; shift; show "$size" "$@"; }\nrun 8 a "b c"',
    'name() { if [ $1 = a ]; then echo first; return; fi; echo other; }; show "$(name a)-$(name b)"',
    'A=1; (A=2); B=$(A=3; echo $A); unset C; export D=4 E=5; show $A $B "${C:-none}" $D$E',
    'A="x y"; B=z; show "$A $B" "$A  ${B} $((1 + 1))" "[\'$A\', \'$B\']" "one\n  $B"',
    "cat >/dev/null <<EOF\nshow no\nit's\nEOF\nshow a 2>&1 b | cat",
    "CMD=\"show --a 'b c'\"; eval $CMD",
    'set -eu -- p q\nwhile [ $# -gt 2 ]; do shift; done; show "$1" $# "${@:2}"',
]


def commands_of(text, environment=(), arguments=()):
    return read_script(text, Path("run.sh"), dict(environment), arguments)


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_words_are_those_of_bash(script):
    printing = 'show() { printf "%s\\0" "$@"; }\n' + script
    expected = subprocess.check_output([shutil.which("bash"), "-c", printing], env={}, text=True).split("\0")[:-1]
    (shown,) = [command.words[1:] for command in commands_of(script).commands if command.words[0] == "show"]
    assert shown == expected


def test_what_only_a_shell_could_tell_is_marked_and_a_guess_is_said(monkeypatch):
    monkeypatch.setenv("ROOT", "ours")
    script = commands_of(
        "DEVICE=$(probe 2>/dev/null && echo npu || echo gpu)\n"
        "if [ -d /data ]; then DATA=/data; else DATA=here; fi\n"
        "mkdir logs && show $DEVICE $DATA $ROOT/$GIVEN $(date +%s) $1",
        {"GIVEN": "given"},
        ["first"],
    )
    words = script.commands[-1].words
    assert list(map(as_written, words)) == ["show", "gpu", "here", "${ROOT}/given", "$(date +%s)", "first"]
    assert [guess[:15] for guess in script.guesses] == ["Line 1: probe 2", "Line 2: [ -d /d"]


@pytest.mark.parametrize(
    "change", ["((A += 3))", "((A++))", "let A=A*3", "read -r A < file", "printf -v A %d 3", "A[0]=3", "A=$((10#08))"]
)
def test_a_variable_that_is_changed_in_a_way_that_is_not_followed_is_unknown(change):
    (_, word) = commands_of(f"A=2\n{change}\nshow $A").commands[-1].words
    assert not is_known(word)


def test_a_line_that_cannot_be_read_is_passed_over_unless_it_has_flags():
    script = commands_of("A=1\necho ${!%%} ${(j:,:)B}\nshow $A")
    assert script.commands[-1].words == ["show", "1"] and "Line 2" in script.guesses[0]
    with pytest.raises(InputError, match=r"run\.sh:2: .* never closed"):
        commands_of("A=1\nshow --name 'a")


@pytest.mark.parametrize(
    "script",
    [
        "f() { f; }; f",
        "A=xx\n" + "A=$A$A\n" * 40,
        "A=(x x)\n" + 'A+=("${A[@]}")\n' * 40,
        "L='1 2 3 4 5 6 7 8 9'; " + "for a in $L; do " * 9 + "true" + "; done" * 9,
        "A=xx; L='1 2 3 4 5 6 7 8 9'; for a in $L; do for b in $L; do A+=$A; done; done",
        "A=('')\n" + 'A+=("${A[@]}" "${A[*]}")\n' * 60,
        "A=xx\n" + "A+=$A\n" * 18 + "".join(f"B{number}=$A.\n" for number in range(5000)),
        "A=xx\n" + ": ${B:=$A}; unset A; A=${B//x/$B}; unset B\n" * 3 + "f() { show $A; f; f; }; f",
        "source run.sh",
    ],
    ids=["recursion", "text", "array", "loops", "appending", "empty items", "copies", "replacing", "sourcing itself"],
)
def test_a_script_that_grows_without_end_is_refused(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.sh").write_text(script)
    with pytest.raises(InputError, match="grows too much"):
        commands_of(script)


def nested_aliases(form):
    levels = [f"a{level}: &a{level} " + form.replace("X", f"*a{level - 1}") for level in range(1, 40)]
    return "{" + ", ".join(["a0: &a0 {k: v}", *levels]) + "}"


@pytest.mark.parametrize("form", ["[X, X, X]", "{<<: [X, X, X]}"])
def test_nested_aliases_are_refused_in_a_flag_and_in_a_file(imported, form):
    with pytest.raises(InputError, match="nested aliases"):
        imported(f"swift sft --model m --dataset d --columns '{nested_aliases(form)}'")
    with pytest.raises(InputError, match="nested aliases"):
        imported(f"model_name_or_path: m\nmore: {nested_aliases(form)}", "sft.yaml")


@pytest.mark.parametrize(
    "line",
    [
        "source common.sh",
        '. "$(dirname "$0")/common.sh"',
        "[ -f scripts/common.sh ] && source scripts/common.sh",
        "cd scripts/parts; if [[ -f rates.sh ]]; then source ./rates.sh 5e-7; fi",
    ],
)
def test_a_sourced_file_is_read(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scripts/parts").mkdir(parents=True)
    Path("scripts/common.sh").write_text('source "$(dirname "${BASH_SOURCE[0]}")/parts/rates.sh" 5e-7')
    Path("scripts/parts/rates.sh").write_text('export LR=$1\nrun() { show "$@"; }\nreturn\nLR=1')
    script = read_script(f"{line}\nrun ${{LR:-1e-4}} $1", Path("scripts/run.sh"), {}, ["own"])
    assert script.commands[-1].words == ["show", "5e-7", "own"] and not script.guesses


@pytest.mark.parametrize("line", ["source gone.sh", "source $ROOT/gone.sh", "export $(cat gone)", 'eval "$(gone)"'])
def test_a_file_that_cannot_be_read_is_named_with_what_may_depend_on_it(line):
    (guess,) = commands_of(f"A=${{A:-1}}\n{line}\nshow $A ${{LR:-1e-4}} $SIZE").guesses
    assert "gone" in guess and "may set LR, SIZE." in guess
