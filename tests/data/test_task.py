"""The settings `prompt` and `system`."""

import pytest

from surefoot import InputError
from surefoot.config import DataSpec
from surefoot.data import load_data
from surefoot.data.rows.task import Task


def prompts(task, *rows):
    data = load_data(DataSpec(name="data", rows=list(rows)), "prompts", {}, skipped_limit=0, task=task)
    return [example.prompt for example in data.examples]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{Subject}: {body text}", "Hi: 7 {Subject}"),
        ("{subject} in \\boxed{}", "Hi in \\boxed{}"),
        ('{Subject} as {"a": {"b": 1}}', 'Hi as {"a": {"b": 1}}'),
        ("{{Subject}} is {Subject}", "{Subject} is Hi"),
    ],
)
def test_a_format_is_filled_once_and_other_braces_are_text(prompt, expected):
    assert prompts(Task(prompt), {"Subject": "Hi", "body text": "7 {Subject}", "prompt": "own"}) == [expected]


def test_a_system_message_goes_only_to_rows_that_have_none():
    user = {"role": "user", "content": "Hi"}
    own = [{"role": "system", "content": "Own."}, user]
    given = [{"role": "system", "content": "Be brief."}, user]
    assert prompts(Task(system="Be brief."), {"prompt": "Hi"}, {"prompt": own}) == [given, own]


def test_a_format_over_a_conversation_shapes_its_last_question():
    turns = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]]
    (prompt,) = prompts(Task("{prompt} ({level})"), {"prompt": turns, "level": 3})
    assert [turn["content"] for turn in prompt] == ["a", "b", "c (3)"]


def test_a_misspelt_column_is_named():
    with pytest.raises(InputError, match=r"names \{Subjet\}, but the columns of .* Did you mean \{Subject\}\?"):
        prompts(Task("{Subjet}: {Body}"), {"Subject": "a", "Body": "b"})


def test_a_saved_format_leaves_other_files_as_they_are():
    assert prompts(Task("{Subject}: {Body}", is_prompt_saved=True), {"prompt": "own"}) == ["own"]
