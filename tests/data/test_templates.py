import pytest
from tiny import TEMPLATE, make_tokenizer, sequences_of

from surefoot.data import DataSet
from surefoot.data.encode import Encoder
from surefoot.data.stream import Stream
from surefoot.data.template import Template
from surefoot.groups import Example, Reply

BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[IN] {{ m.content }} [/IN]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
HEADERS = (
    "{% for m in messages %}{{ m.role }}:{{ '\\n' }}{{ m.content }}{{ eos_token }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '\\n' }}{% endif %}"
)
FORGETS_REASONING = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def demonstration(*texts, **fields):
    return Example(chat(*texts[:-1]), (Reply(texts[-1]),), train_history=True, **fields)


def encoder_with(template=TEMPLATE, text=None, limit=None, **options):
    return Encoder(Template(make_tokenizer(template, **options), text), 64, limit)


def shown(encoder, group):
    """Each sequence as text, with its trained tokens between « and »."""
    decode = encoder.template.tokenizer.decode
    return [
        decode(group.prompt)
        + "".join(f"«{decode([t])}»" if on else decode([t]) for t, on in zip(tokens, loss_mask, strict=True)).replace(
            "»«", ""
        )
        for tokens, loss_mask in sequences_of(group)
    ]


@pytest.mark.parametrize(
    ("template", "marker", "expected"),
    [
        (
            TEMPLATE,
            "<|assistant|>",
            "<|user|>q<|end|>\n<|assistant|>«cd<|end|>»\n<|user|>{}x<|end|>\n<|assistant|>«ef<|end|>»",
        ),
        (BRACKETS, "[/IN]", "<s>[IN] q [/IN]«cd</s>»[IN] {}x [/IN]«ef</s>»"),
        (HEADERS, "assistant:\n", "user:\nq</s>\n\nassistant:\n«cd</s>»\n\nuser:\n{}x</s>\n\nassistant:\n«ef</s>»"),
    ],
)
def test_exactly_the_replies_are_trained_even_if_a_user_quotes_the_marker(template, marker, expected):
    encoder = encoder_with(template)
    assert shown(encoder, encoder.demonstration(demonstration("q", "cd", marker + "x", "ef"))) == [
        expected.format(marker.replace("|", "<unk>"))  # It stays text, and the tokenizer has no bar.
    ]


def test_each_turn_is_trained_on_the_prefix_that_it_sees_in_use():
    encoder = encoder_with(FORGETS_REASONING)
    assert shown(encoder, encoder.demonstration(demonstration("q", "<think>t</think>c", "r", "<think>u</think>d"))) == [
        "<|user|>q<|end|>\n<|assistant|>«<think>t</think>c<|end|>»",
        "<|user|>q<|end|>\n<|assistant|>c<|end|>\n<|user|>r<|end|>\n<|assistant|>«<think>u</think>d<|end|>»",
    ]


def test_tool_calls_are_trained_and_their_results_are_not():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    prompt = [*chat("q"), call, {"role": "tool", "content": "42"}]
    encoder = encoder_with()
    (text,) = shown(encoder, encoder.demonstration(Example(prompt, (Reply("c"),), train_history=True)))
    assert text == (
        '<|user|>q<|end|>\n<|assistant|>«<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|end|>»\n'
        "<|user|><tool_response>\n42\n</tool_response><|end|>\n<|assistant|>«c<|end|>»"
    )


@pytest.mark.parametrize("template", [BRACKETS, None])
def test_one_bos_and_the_same_prompt_in_sft_and_rollouts(template):
    encoder, example = encoder_with(template, adds_bos=True), demonstration("q", "c")
    prompt = encoder.prompt(example).prompt.tolist()
    assert prompt[0] == 1 and prompt.count(1) == 1
    assert encoder.demonstration(example).prompt.tolist() == prompt


def test_a_text_template_and_plain_text():
    encoder = encoder_with(None, "q: {prompt}\na: {response}", adds_bos=True)
    assert shown(encoder, encoder.demonstration(demonstration("x", "y"))) == ["<s>q: x\na:« y</s>»"]
    assert shown(encoder, encoder.demonstration(Example(None, (Reply("cd"),)))) == ["<s>«cd</s>»"]


def test_a_token_that_would_span_the_seam_is_kept_apart():
    encoder = encoder_with(None)
    assert shown(encoder, encoder.demonstration(demonstration("ca", "bd"))) == ["ca«bd</s>»"]


def test_a_limit_that_leaves_no_reply_is_counted_and_named(caplog):
    data = DataSet("rows", examples=[demonstration("q" * size, "cd", file="f", line=size) for size in (1, 20)])
    assert len(encoder_with(limit=10).encode_all(data, "demonstration", 0.5)) == 1
    assert "skipped 1 of 2 rows: no reply token" in caplog.text and "f:20" in caplog.text


@pytest.mark.parametrize("kind", ["preference", "comparison"])
def test_a_pair_that_differs_only_past_the_limit_is_left_out(kind, caplog):
    pairs = [Example("q", (Reply(same + "x", 1), Reply(same + "y", 0))) for same in ("c", "c" * 20)]
    assert len(encoder_with(limit=12).encode_all(DataSet("rows", examples=pairs), kind, 0.5)) == 1
    assert "do not differ within 12 tokens" in caplog.text


def test_an_epoch_passes_over_each_set_by_its_weight():
    stream = Stream([(list("abc"), 2), (list("wxyz"), 0.5)], size=3, seed=0, shuffle=True)
    epochs = [[row for _ in range(stream.steps_per_epoch) for row in stream.next_batch().values()] for _ in range(2)]
    assert sorted(epochs[0])[:6] == list("aabbcc") and epochs[0] != epochs[1]
    assert sorted(epochs[0] + epochs[1])[12:] == list("wxyz")
