import json
import random

import pytest

from surefoot.config import DataSpec
from surefoot.data import describe, example_for_grading, load_data
from surefoot.data.rows.columns import COLUMN_NAMES
from surefoot.errors import InputError


def one(row, purpose, **columns):
    return load_data(DataSpec(name="<python>", rows=[row]), purpose, columns, 0).examples[0]


def turn(role):
    return lambda content: {"role": role, "content": content}


system, user, bot = turn("system"), turn("user"), turn("assistant")
CHAT = [user("Hi"), bot("Hello"), user("Q")]
SCORED = [{"answer": "B", "score": 1}, {"answer": "A", "score": "2.5"}]


@pytest.mark.parametrize(
    ("row", "prompt", "reply", "history"),
    [
        ({"text": "A"}, None, "A", False),
        ({"messages": [*CHAT, bot("A")]}, CHAT, "A", True),
        ({"messages": CHAT}, CHAT[:1], "Hello", True),
        ({"messages": json.dumps([*CHAT, bot("A")])}, CHAT, "A", True),
        ({"prompt": CHAT, "completion": [bot("A")]}, CHAT, "A", False),
        ({" Prompt": "Q", "COMPLETION": 0}, "Q", "0", False),
        ({"q": "Q", "a": "A"}, "Q", "A", False),
        ({"input": "Q", "output": "A"}, "Q", "A", False),
        ({"instruction": "Q", "input": "more", "output": ["A", "B"]}, "Q\nmore", "A", False),
        ({"system": "S", "query": "Q", "response": "A", "history": [["Hi", "Hello"]]}, [system("S"), *CHAT], "A", True),
        ({"conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, [user("Q")], "A", True),
        ({"question": "Q", "answer": "So.\n#### 4"}, "Q", "So.\n#### 4", False),
        ({"problem": "Q", "answer": "4", "solution": "So."}, "Q", "So.", False),
        ({"prompt": "Q", "prefix": "Answer:", "answers": SCORED}, "Q\nAnswer:", "A", False),
        ({"prompt": "Q", "answers": "A"}, "Q", "A", False),
        ({"prompt": "Q", "completion": "A", "label": True}, "Q", "A", False),
    ],
)
def test_demonstrations(row, prompt, reply, history):
    example = one(row, "demonstrations")
    assert (example.prompt, example.replies[0].content, example.train_history) == (prompt, reply, history)
    assert example.row is row


HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q\n\nAssistant: "


@pytest.mark.parametrize(
    ("row", "prompt", "replies"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Q", {"A": 1, "B": 0}),
        ({"chosen": [*CHAT, bot("A")], "rejected": [*CHAT, bot("B")]}, CHAT, {"A": 1, "B": 0}),
        ({"prompt": "Q", "chosen": [*CHAT, bot("A")], "rejected": [*CHAT, bot("B")]}, CHAT, {"A": 1, "B": 0}),
        ({"conversations": CHAT, "chosen": bot("A"), "rejected": bot("B")}, CHAT, {"A": 1, "B": 0}),
        ({"messages": [*CHAT, bot("A")], "rejected_response": "B"}, CHAT, {"A": 1, "B": 0}),
        ({"query": "Q", "response": "A", "rejected_response": "B"}, "Q", {"A": 1, "B": 0}),
        ({"chosen": HH + "A", "rejected": HH + "B"}, CHAT, {"A": 1, "B": 0}),
        ({"chosen": "It is blue", "rejected": "It is black"}, "It is", {" blue": 1, " black": 0}),
        ({"chosen": "天是蓝的", "rejected": "天是绿的"}, "天是", {"蓝的": 1, "绿的": 0}),
        ({"chosen": "Good", "rejected": "Gory"}, "", {"Good": 1, "Gory": 0}),
        ({"instruction": "Q", "output": ["A", "B", "C"]}, "Q", {"A": 2, "B": 1, "C": 0}),
        ({"prompt": "Q", "answers": SCORED}, "Q", {"A": 2.5, "B": 1}),
    ],
)
def test_preferences(row, prompt, replies):
    example = one(row, "preferences")
    assert example.prompt == prompt
    assert [(reply.content, reply.score) for reply in example.replies] == list(replies.items())


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"question": "Q", "answer": "So.\n#### 1,200"}, "1,200"),
        ({"problem": "Q", "answer": 0, "solution": "So."}, 0),
        ({"prompt": "Q", "reward_model": {"ground_truth": "204"}}, "204"),
        ({"prompt": "Q", "answer": None, "reward_model": {"ground_truth": 0}}, 0),
        ({"problem": "Q", "tests": {"inputs": [[None]], "fn_name": None}, "solution": "pass"}, {"inputs": [[None]]}),
        ({"text": "Q", "test_list": ["assert f()"]}, {"assert_case": ["assert f()"], "setup": ""}),
        ({"prompt": "Q", "test": "T", "entry_point": "f"}, {"test_code": "T", "entry_point": "f", "prompt": "Q"}),
        ({"messages": [user("Q"), bot("A")]}, "A"),
        ({"messages": [user("Q"), bot("A")], "solution": "S"}, "S"),
        ({"prompt": "Q", "label": "7"}, "7"),
        ({"prompt": "Q"}, None),
    ],
)
def test_gold_is_the_same_in_training_and_grading(row, gold):
    example = one(row, "prompts")
    assert repr(example.gold) == repr(gold)
    assert example.prompt in ("Q", [user("Q")], "Q\nYour code should pass this test:\nassert f()")
    graded = example_for_grading({**row, "response": "R"}, "f", 1, {})
    assert (graded.prompt, graded.gold) == (example.prompt, gold)


def test_grading_needs_no_prompt():
    example = example_for_grading({"right": 0, "response": "R"}, "f", 3, {"answer": "right"})
    assert (example.prompt, example.gold, example.where) == ("", 0, "f:3")


def test_tools_and_typed_parts():
    parts = [{"type": "image", "image": "https://example.org/a.png"}, {"type": "text", "text": "Q"}]
    call = {"from": "function_call", "value": '{"name": "f", "arguments": "{\\"n\\": 1}"}'}
    turns = [user(parts), call, {"from": "observation", "value": {"ok": True}}, bot("A")]
    example = one({"conversations": turns, "tools": '[{"name": "f"}]'}, "demonstrations")
    assert example.prompt == [
        user("<image>Q"),
        bot("") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}]},
        {"role": "tool", "content": '{"ok": true}'},
    ]
    assert example.tools == [{"type": "function", "function": {"name": "f"}}]
    assert example.images == ("https://example.org/a.png",)


def test_a_mapping_wins_where_the_column_exists(caplog):
    example = one({"prompt": "no", "Ask": "Q", "output": "no", "say": "A"}, None, prompt="ask", completion="say")
    assert (example.prompt, example.replies[0].content) == ("Q", "A")
    assert one({"prompt": "Q"}, "prompts", prompt="ask").prompt == "Q"
    assert "columns.prompt=ask does not apply" in caplog.text


@pytest.mark.parametrize(
    ("row", "purpose", "columns", "message"),
    [
        ({"ask": "Q", "say": "A"}, "demonstrations", {}, "columns are ask, say.*columns.prompt=<column>"),
        ({"prompt": "Q", "completion": "A"}, "preferences", {}, "columns.chosen=<column>"),
        ({"text": "A"}, "prompts", {}, "columns.prompt=<column>"),
        ({"question": "Q", "input": "I"}, "prompts", {}, "columns.prompt=question or columns.prompt=input"),
        ({"prompt": "Q", "answers": ["A", "B"]}, "preferences", {}, "columns.completion=answers"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "demonstrations", {}, "columns.label=label"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "demonstrations", {"label": "label"}, "reply as bad"),
        ({"prompt": "Q"}, "prompts", {"promt": "q"}, "Did you mean columns.prompt"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "preferences", {}, "identical"),
        ({"prompt": "Q", "answers": [SCORED[0]] * 2}, "preferences", {}, "same score"),
        ({"chosen": [user("1"), bot("A")], "rejected": [user("2"), bot("B")]}, "preferences", {}, "different prompts"),
        ({"prompt": "\ud83d"}, "prompts", {}, "lone surrogate"),
    ],
)
def test_refusals_name_the_cause(row, purpose, columns, message):
    with pytest.raises(InputError, match=message):
        one(row, purpose, **columns)


@pytest.mark.parametrize("purpose", [None, "prompts", "demonstrations", "preferences"])
def test_any_row_is_understood_or_refused(purpose):
    rng = random.Random(0)
    names = sorted({*COLUMN_NAMES, "test_list", "reward_model", "prefix"}) + ["prompt", "chosen", "rejected"] * 4
    values = [None, "", "a b", "a c", 0, True, 1.5, [], (), {}, "[]", [[]], [None], ["a", "b"], [["a", "b"]], [{}]]
    values += [CHAT, [*CHAT, bot("A")], [bot("B")], bot(["x"]), SCORED, HH, b"x", [bot("") | {"tool_calls": [1]}]]
    understood = 0
    for _ in range(4000):
        row = {name: rng.choice(values) for name in rng.sample(names, rng.randint(1, 5))}
        try:
            example = one(row, purpose)
        except InputError:
            continue
        understood += 1
        json.dumps(describe(example))
        assert example.prompt or purpose != "prompts", row
        assert example.replies or purpose != "demonstrations", row
        assert purpose != "preferences" or example.replies[0].score > example.replies[-1].score, row
    assert understood > 20


def test_implicit_prompts_lose_no_text():
    rng = random.Random(0)
    for _ in range(300):
        start = "x" + "".join(rng.choices("ab 中", k=rng.randint(0, 9)))
        texts = [start + "".join(rng.choices("ab 中", k=3)) + end for end in "12"]
        example = one({"chosen": texts[0], "rejected": texts[1]}, "preferences")
        assert [example.prompt + reply.content for reply in example.replies] == texts
