"""Users' functions, in our convention and in those of other tools."""

import asyncio
import functools
import threading
from dataclasses import replace

import pytest
from rewards.grading import grade, graders, sample, specs, values

from surefoot.errors import InputError
from surefoot.groups import Score
from surefoot.rewards.names import is_function, rewards_by_name

CHAT = [{"role": "user", "content": "2+2?"}]


def test_parameters_are_filled_by_name():
    def everything(completion, prompt, answer, tokens, finished, max_tokens, level, bonus, **rest):
        given = (completion, prompt, answer, tokens, finished, max_tokens, level, bonus, rest)
        others = {"topic": "sums", "turns": [{"role": "assistant", "content": "4"}]}
        return given == ("4", CHAT, 0, (5, 6), True, 9, 3, 2, others)

    async def later(completion, /, level=10):
        await asyncio.sleep(0)
        return level

    rewards = [
        {"name": "everything", "function": everything, "options": {"bonus": 2}},
        later,
        functools.partial(lambda level, times: level * times, times=5),
        {"name": "only", "function": lambda: 1, "sources": ["a"]},
    ]
    full = sample("4", 0, CHAT, "a", (5, 6), 9, level=3, topic="sums", answer="raw")
    sparse = sample("4", 0, source="b", level=None)
    with graders(rewards) as pool:
        assert pool.check([full.example, sparse.example]) == []
        first, second = grade(pool, [full, sparse])
    assert values(first) == {"everything": 1, "later": 3, "partial": 15, "only": 1}
    assert second == {"everything": Score(None), "later": Score(10), "partial": Score(None), "only": Score(None)}


def test_what_a_function_may_return():
    good = [True, -2, None, {"score": 0.5, "acc": True, "pred": "x"}, Score(0.0, "timeout", "slow")]
    bad = [float("nan"), float("inf"), "1", [1], {"reward": 1}, {"score": "a"}, Score(float("nan")), 10**400]
    with graders(lambda index: (good + bad)[index]) as pool:
        scores = [one["lambda"] for one in grade(pool, [sample("", index=i) for i in range(len(good + bad))])]
    assert scores[:5] == [Score(1.0), Score(-2.0), Score(None), Score(0.5, extras={"acc": 1.0}), good[4]]
    assert [(score.value, score.status) for score in scores[5:]] == [(None, "error")] * len(bad)


FILES = {
    "trl_style.py": """
async def accuracy(prompts, completions, completion_ids, answer, **kwargs):
    assert prompts[0][0]["role"] == "user" and completion_ids == [[5, 6]] and kwargs["label"] == ["four"]
    return [float(c[0]["content"] == a.split("#### ")[1]) for c, a in zip(completions, answer)]
""",
    "verl_style.py": """
def helper(): ...
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str in ground_truth), "index": extra_info["index"], "gsm": data_source == "gsm"}
""",
    "swift_style.py": """
from swift.llm import PtEngine
from swift.plugin import ORM, orms, rm_plugins
from swift.plugin.rm_plugin import DefaultRMPlugin
from swift.rewards import AsyncORM
from swift.utils import get_logger
get_logger().debug("loading")
class Right(ORM):
    def __call__(self, completions, solution, **kwargs):
        assert kwargs["messages"][0][-1] == {"role": "assistant", "content": completions[0]}
        return [float(c == s) for c, s in zip(completions, solution)]
class Long(AsyncORM):
    def __init__(self, args=None, **kwargs):
        super().__init__(args)
    async def __call__(self, completions, **kwargs):
        return [len(ids) * self.args.rate for ids in kwargs["response_token_ids"]]
class Other(DefaultRMPlugin): ...
orms["right"], orms["long"], rm_plugins["other"] = Right, Long, Other
""",
    "openrlhf_style.py": """
from array import array  # Has tolist, as a tensor does.
def reward_func(queries, prompts, labels, **kwargs):
    assert prompts == ["<user>2+2?"] and labels == ["four"]
    rewards = array("f", [query == prompt + "4" for query, prompt in zip(queries, prompts)])
    return {"rewards": rewards, "scores": rewards, "extra_logs": {"length": array("f", [len(queries[0])])}}
""",
}


def test_files_written_for_other_tools_load_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    rewards = ["trl_style.py", "verl_style.py", "openrlhf_style.py", "swift_style.py:right"]
    row = {"answer": "So #### 4", "label": "four", "extra_info": {"index": 7}}
    samples = [replace(sample(text, "4", CHAT, "gsm", (5, 6), **row), rendered_prompt="<user>2+2?") for text in "45"]
    with graders([*rewards, {"name": "swift_style.py:long", "options": {"rate": 0.25}}]) as pool:
        assert pool.check([samples[0].example]) == []
        right, wrong = grade(pool, samples)
    assert values(right) == {"trl_style": 1, "verl_style": 1, "openrlhf_style": 1, "right": 1, "long": 0.5}
    assert values(wrong) == {"trl_style": 0, "verl_style": 0, "openrlhf_style": 0, "right": 0, "long": 0.5}
    assert right["verl_style"].extras == {"index": 7, "gsm": 1}
    assert right["openrlhf_style"].extras == {"scores": 1, "length": 11}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("absent.py:f", "there is no file absent.py"),
        ("two.py:third", "no function 'third'. It defines: first, second"),
        ("two.py", "write two.py:name"),
        ("broken.py", "ModuleNotFoundError: No module named 'not_installed'"),
        ({"name": "two.py:first", "options": {"scale": 2}}, "no option 'scale'"),
        ({"name": "repetition", "options": {"n": 2}}, "Its options are: ngram, max_penalty"),
        ({"name": "format", "options": {"pattern": "("}}, "pattern: .*regular expression"),
        (lambda completion, lock=threading.Lock(): 1, "cannot be copied"),  # noqa: B008
    ],
)
def test_a_wrong_reward_is_refused_at_once(tmp_path, monkeypatch, reward, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.py").write_text("def first(completion): ...\ndef second(completion): ...\n")
    (tmp_path / "broken.py").write_text("import not_installed\n")
    with pytest.raises(InputError, match=message):
        graders([reward])


def test_check_names_what_the_data_lacks():
    with graders([{"name": "f", "function": lambda completion, levle: 1, "sources": ["a"]}]) as pool:
        with pytest.raises(InputError, match=r"parameter 'levle'. The columns are: level, topic\."):
            pool.check([sample("", source="a", level=1, topic="x").example, sample("", source="b", levle=1).example])
        with pytest.raises(InputError, match=r"sources \['a'\], but the data's sources are \['b'\]"):
            pool.check([sample("", source="b", levle=1).example])


def test_functions_are_told_from_models_and_named(tmp_path):
    given = specs(["math", "a/r.py", "b/r.py", "r.py:f", "pkg.mod:f", lambda: 1, "org/rm-1.5b", str(tmp_path)])
    assert [is_function(spec) for spec in given] == [True] * 6 + [False] * 2
    assert list(rewards_by_name(given)) == ["math", "r", "r_2", "f", "f_2", "lambda", "rm-1.5b", tmp_path.name]
    for wrong, right in [("maths", "math"), ("accuracy", "math"), ("fromat", "format")]:
        with pytest.raises(InputError, match=f"Did you mean {right}"):
            is_function(specs(wrong)[0])


def test_other_tools_functions_get_none_for_what_a_row_lacks():
    def trl(completions, answer, **kwargs):
        return [0.5 if gold is None else 1.0 for gold in answer]

    def verl(data_source, solution_str, ground_truth, extra_info):
        return 0.5 if ground_truth is None else 1.0

    def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": 0.5 if gold is None else 1.0} for gold in ground_truths]

    with graders([trl, verl, verl_batch]) as pool:
        scores = grade(pool, [sample("c", "4", answer="4"), sample("c", answer=None), sample("c")])
    assert [list(values(each).values()) for each in scores] == [[1.0] * 3, [0.5] * 3, [0.5] * 3]


def test_the_columns_that_functions_ask_for():
    def named(completion, rubric):
        return 1.0

    def looked_up(completions, **columns):
        return [len(each) for each in columns["notes"]]

    with graders([named, looked_up, "format"]) as pool:
        assert pool.columns_read({"rubric", "notes", "context"}) == {"rubric", "notes"}
