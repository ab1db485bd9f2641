"""What a row says reaches the model or a reward, or we say once that it did not."""

import json
import logging

import pytest
from real_templates import real_tokenizer, tokenizer_for
from tiny import TEMPLATE, make_tokenizer, sequences_of

from surefoot import InputError
from surefoot.config import Config
from surefoot.data import load_data
from surefoot.data.encode import Encoder
from surefoot.data.rows.shapes import PURPOSES
from surefoot.data.template import Template
from surefoot.data.unseen import UnseenText


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def encode(data, kind="demonstration", tokenizer=None, text=None, trained="replies", **columns):
    """Each sequence as text, with its trained tokens between « and »."""
    tokenizer = tokenizer or tokenizer_for(TEMPLATE)
    encoder = Encoder(Template(tokenizer, text), len(tokenizer), trained=trained)
    unseen = UnseenText(columns)
    groups = encoder.encode_all(load_data(Config(data=data).data[0], PURPOSES[kind], columns, 0.1), kind, 0.1, unseen)
    unseen.report()
    shown = []
    for group in groups:
        prompt = tokenizer.decode(group.prompt)
        shown += [] if group.trajectories else [prompt]
        for tokens, loss_mask in sequences_of(group):
            pieces = [
                f"«{tokenizer.decode([t])}»" if on else tokenizer.decode([t])
                for t, on in zip(tokens, loss_mask, strict=True)
            ]
            shown.append(prompt + "".join(pieces).replace("»«", ""))
    return shown


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


ONLY_THE_SECOND = "<|user|>2+2?<|end|>\n<|assistant|>5<|end|>\n<|user|>Again.<|end|>\n<|assistant|>«4<|end|>»"


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}, {"training": "false"}, {"masked": True}],
)
def test_a_marked_turn_is_not_trained(mark, caplog):
    messages = [user("2+2?", weight=0), assistant("5", **mark), user("Again."), assistant("4", weight=1)]
    assert encode([{"messages": messages}]) == [ONLY_THE_SECOND] and not warnings_in(caplog)


@pytest.mark.parametrize("mask", [[0, 0, 0, 1], [False, True], "[0, 1]"])
def test_a_rows_loss_mask(mask):
    messages = [user("2+2?"), assistant("5"), user("Again."), assistant("4")]
    assert encode([{"messages": messages, "loss_mask": mask}]) == [ONLY_THE_SECOND]
    shared = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "5"}, *messages[2:]]
    assert encode([{"conversations": json.dumps(shared), "loss_mask": mask}]) == [ONLY_THE_SECOND]
    assert "train" not in messages[1]


def test_a_last_turn_that_is_not_trained_is_left_out_and_named(caplog):
    messages = [user("2+2?"), assistant("4"), user("Sure?"), assistant("No.", weight=0)]
    assert encode([{"messages": messages}]) == ["<|user|>2+2?<|end|>\n<|assistant|>«4<|end|>»"]
    assert "`messages[assistant].content` in 1 row, such as 'No.'" in caplog.text


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [user("q"), assistant("c", weight=0.5)]}, "weight other than 0 or 1"),
        ({"messages": [user("q"), assistant("c", weight=0)]}, "no assistant turn to train"),
        ({"messages": [user("q"), assistant("c")], "loss_mask": [0, 0, 0, 1, 1]}, "loss_mask has neither"),
        ({"prompt": "q", "completion": "c", "loss_mask": [0, 1]}, "loss_mask has neither"),
        ({"system": "s", "prompt": "<|user|>q<|end|>\n<|assistant|>", "completion": "c"}, "through the chat template"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, reason):
    with pytest.raises(InputError, match=reason):
        encode([row])


BOAT = {"instruction": "Who owns the boat?", "context": "It is the baker's.", "response": "The baker."}
PLUM = {"question": "Which is a fruit?", "choices": ["leek", "plum"], "answer": 1}


@pytest.mark.parametrize(
    ("row", "column", "prompt"),
    [
        (BOAT, "context", "Who owns the boat?\nIt is the baker's."),
        (PLUM, "choices", "Which is a fruit?\nleek\nplum"),
        (
            {"messages": [user("Who?"), assistant("He.")], "notes": "It is the baker's."},
            "notes",
            "Who?\nIt is the baker's.",
        ),
        ({"prompt": "谁？", "response": "他。", "背景": "这条船是面包师的。"}, "背景", "谁？\n这条船是面包师的。"),
    ],
)
@pytest.mark.parametrize("kind", ["demonstration", "prompt"])
def test_a_column_of_text_is_named_until_it_is_used(row, column, prompt, kind, caplog):
    encode([row] * 3, kind)
    (warning,) = warnings_in(caplog)
    assert f"`{column}` in 3 rows" in warning and f"columns.input={column}" in warning
    caplog.clear()
    assert encode([row], kind, input=column)[0].startswith(f"<|user|>{prompt}<|end|>") and not warnings_in(caplog)


def test_ordinary_columns_are_not_named(caplog):
    ordinary = {
        "id": "q 17 of 20",
        "uuid": "0b1e-77",
        "source": "the open web, 2020 crawl",
        "subject": "Counting & Probability",
        "category": "closed question answering",
        "tags": ["sums", "easy"],
        "createdAt": "Monday 3 February 2021",
        "extra_info": {"split": "train", "note": "kept for the second round"},
        "votes": 4,
    }
    encode([{"messages": [user("2+2?", name="Ana Ben Chen"), assistant("4")], **ordinary}])
    encode([{"question": "2+2?", "solution": "Two and two make four.", "answer": "4", **ordinary}], "prompt")
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("gsm8k/test.jsonl", "prompt"),
        ("math500/test.jsonl", "prompt"),
        ("aime/aime24.parquet", "prompt"),
        ("mbpp/mbpp.jsonl", "prompt"),
        ("oasst_zh/oaast_sft_zh.json", "demonstration"),
        ("llama_factory/dpo_en_demo.json", "preference"),
        ("llama_factory/glaive_toolcall_en_demo.json", "demonstration"),
    ],
)
def test_public_data_sets_lose_nothing(public_data, file, kind, caplog):
    tokenizer = real_tokenizer(public_data, "qwen2_5")
    data = load_data(Config(data=public_data / file).data[0], PURPOSES[kind], {}, 0.1)
    data.examples = data.examples[:100]
    unseen = UnseenText({})
    Encoder(Template(tokenizer), len(tokenizer)).encode_all(data, kind, 0.1, unseen)
    assert not unseen.dropped


CALLS = [{"function": {"name": "look", "arguments": {"city": city}}} for city in ("Oslo", "Bern")]


@pytest.mark.parametrize(
    ("name", "messages", "place"),
    [
        ("llama3_2", [user("q"), assistant("c", reasoning="Let me see")], "messages[assistant].reasoning"),
        ("qwen3_5_nothink", [user("q"), assistant("<think>Let me see</think>c")], "messages[assistant].content"),
        ("llama3_2", [user("q"), assistant("Let me see", tool_calls=CALLS[:1])], "messages[assistant].content"),
        ("qwen3", [user("q"), assistant("c", tool_plan="Let me see")], "messages[assistant].tool_plan"),
        ("qwen3", [user("q"), assistant("c"), user("And then?")], "messages[user].content"),
    ],
)
def test_what_a_template_leaves_out_is_named(public_data, name, messages, place, caplog):
    encode([{"messages": messages}] * 2, tokenizer=real_tokenizer(public_data, name))
    (warning,) = warnings_in(caplog)
    assert f"{place}` in 2 rows" in warning


def test_a_system_column_that_loses_to_a_system_turn_is_named(caplog):
    encode([{"system": "Be kind", "messages": [{"role": "system", "content": "Be brief"}, user("q"), assistant("c")]}])
    assert "`system` in 1 row" in caplog.text


@pytest.mark.parametrize("text", ["cd", "<s>cd", "cd</s>", "<s>cd</s>"])
def test_plain_text_has_one_start_and_one_end(text):
    assert encode([{"text": text}], tokenizer=make_tokenizer(adds_bos=True)) == ["<s>«cd</s>»"]


def test_text_that_has_been_through_the_template():
    prompt = "<|user|>2+2?<|end|>\n<|assistant|>"
    assert encode([{"prompt": prompt}], "prompt") == [prompt]
    assert encode([{"text": f"{prompt}4<|end|>\n"}])[0].endswith("4<|end|>\n»")
    pair = {"prompt": prompt, "chosen": "4<|end|>\n", "rejected": "5"}
    assert encode([pair], "preference") == [f"{prompt}«4<|end|>»", f"{prompt}«5<|end|>»"]
    assert encode([pair], "comparison")[0].startswith(f"{prompt}4<|end|>\n«")


def test_a_prefilled_reply_in_each_method():
    prompt = [user("q"), assistant("{")]
    start = "<|user|>q<|end|>\n<|assistant|>"
    assert encode([{"prompt": prompt}], "prompt") == [start + "{"]
    for completion in ("c}", [assistant("c}")]):
        assert encode([{"prompt": prompt, "completion": completion}]) == [start + "{«c}<|end|>»"]
    pair = {"prompt": prompt, "chosen": "c}", "rejected": "d"}
    assert encode([pair], "preference") == [start + "{«c}<|end|>»", start + "{«d<|end|>»"]
    assert encode([pair], "comparison")[0].startswith(start + "{c}<|end|>")
    assert encode([{"messages": prompt}], "prompt") == [start]
    assert encode([{"messages": prompt}]) == [start + "«{<|end|>»"]


def test_a_pair_that_differs_in_an_earlier_turn(public_data):
    sides = [[user("2+2?"), assistant(said), user("Thanks"), assistant("Welcome")] for said in "45"]
    pair = {"chosen": sides[0], "rejected": sides[1]}
    assert encode([pair], "preference")[1].endswith("«5<|end|>»\n<|user|>Thanks<|end|>\n<|assistant|>«Welcome<|end|>»")
    *_, first, second = encode([pair], "preference", real_tokenizer(public_data, "qwen3"))
    assert first.endswith("«<think>\n\n</think>\n\n5<|im_end|>»")
    assert "assistant\n5<|im_end|>" in second and second.endswith("«<think>\n\n</think>\n\nWelcome<|im_end|>»")


def test_a_text_template_is_filled_from_columns(caplog):
    rows = [{"subject": "A late parcel from Oslo", "prompt": "q", "response": "c"}, {"prompt": "q", "response": "c"}]
    tokenizer = tokenizer_for(None)
    text = "{Subject}: {prompt} \\boxed{x} {response}"
    expected = ["A late parcel from Oslo: q \\boxed{x}« c</s>»", ": q \\boxed{x}« c</s>»"]
    assert encode(rows, tokenizer=tokenizer, text=text) == expected and not warnings_in(caplog)
    assert encode(rows, tokenizer=tokenizer) == expected  # As a later stage finds it, saved with the model.


def test_which_tokens_sft_trains():
    rows = [
        {"messages": [user("c"), assistant("d")]},
        {"prompt": "c", "completion": "d"},
        {"messages": [user("c"), assistant("e", weight=0), user("c"), assistant("d")]},
    ]
    marked = encode(rows[2:])
    whole = "<|user|>«c<|end|>\n<|assistant|>d<|end|>\n»"
    assert encode(rows, trained="all") == [whole, whole, *marked]
    assert encode(rows, trained="conversations") == [whole, "<|user|>c<|end|>\n<|assistant|>«d<|end|>\n»", *marked]
