"""Other programs give a saved model the system message that it was trained with, and our own jobs are as they were."""

import shutil

import pytest
from real_templates import NAMES, real_tokenizer
from tiny import TEMPLATE, make_tokenizer, trainer_for
from transformers import AutoTokenizer

from surefoot.data.template import Template
from surefoot.jobs.export import export
from surefoot.models.saving.tokenizer_files import write_chat_template
from surefoot.shipping.modelfile import frame_of

HOSTILE = 'Say "{{ 7 * 7 }}" {% endif %} #} \\n \\ """\r\nPARAMETER stop x\n\t\u00a0é🙂\x07'
SYSTEM = {"role": "system", "content": HOSTILE}
CHAT = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}, {"role": "user", "content": "e"}]
NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def plainly(tokenizer, messages, source=None, **variables):
    options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(messages, **options, **variables)


def assert_has_default(tokenizer):
    original = tokenizer.chat_template
    template = Template(tokenizer)
    render = template.writer.renderer.render
    saved = template.for_other_programs(HOSTILE)
    assert plainly(tokenizer, CHAT, saved) == render([SYSTEM, *CHAT], ask=True)
    own = [{"role": "system", "content": "f"}, *CHAT]
    if template.writer.renderer.system.first:
        assert plainly(tokenizer, own, saved) == plainly(tokenizer, own)

    frame = frame_of(template, saved)
    turns = f"c{frame.before_reply}d{frame.after_reply}e{frame.asking}"
    assert frame.opening + turns == render([SYSTEM, *CHAT], ask=True)
    assert f"{frame.before_system}f{frame.after_system}{turns}" == render(own, ask=True)

    tokenizer.chat_template = saved
    assert Template(tokenizer).tokenizer.chat_template == original


@pytest.mark.parametrize("source", [TEMPLATE, "\n" + TEMPLATE, NO_SYSTEM])
def test_the_default_gives_the_trained_prompt(source):
    assert_has_default(make_tokenizer(source))


@pytest.mark.parametrize("name", NAMES)
def test_it_does_so_in_released_templates(public_data, name):
    assert_has_default(real_tokenizer(public_data, name))


def test_the_runs_variables_are_defaults_too():
    source = "{{ mode }} {{ options | tojson }}"
    variables = {"mode": False, "options": {"a": {"b": [1.5, None, '"']}}}
    tokenizer = make_tokenizer(source + TEMPLATE)
    saved = Template(tokenizer, variables=variables).for_other_programs(None)
    assert plainly(tokenizer, CHAT, saved) == plainly(tokenizer, CHAT, **variables)
    assert plainly(tokenizer, CHAT, saved, mode=True).startswith("True")


def test_named_templates_each_get_it(tmp_path):
    tokenizer = make_tokenizer({"default": TEMPLATE, "tool_use": "t" + TEMPLATE})
    tokenizer.save_pretrained(tmp_path)
    write_chat_template(Template(tokenizer).for_other_programs("hi"), tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert plainly(loaded, CHAT, "tool_use").startswith("t<|system|>hi<|end|>")
    assert Template(loaded).tokenizer.chat_template == tokenizer.chat_template


@pytest.mark.parametrize(("system", "opening"), [(None, "<|system|>hi"), ("", "<|user|>"), ("no", "<|system|>no")])
def test_a_later_stage_has_its_own_system_message_and_no_other(full, tmp_path, system, opening):
    rows = [{"messages": CHAT[:2]}]
    with trainer_for(str(full.final), "sft", data=rows, system=system) as trainer:
        prompt = trainer.inputs.tokenizer.decode(trainer.inputs.train[0].groups[0].prompt)
        trainer.inputs.save_model(trainer.policy, {}, tmp_path)
    assert prompt.startswith(opening) and prompt.count("<|system|>") <= 1
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert plainly(tokenizer, CHAT[:1]) == prompt
    assert tokenizer.chat_template.count("surefoot") == (system != "")


def test_a_vision_models_default_has_typed_parts(models, train):
    tokenizer = AutoTokenizer.from_pretrained(train(model=models("idefics3"), system="hi", steps=1).final)
    question = [{"role": "user", "content": [{"type": "text", "text": "c"}]}]
    assert plainly(tokenizer, question).startswith("<|system|>hi<|end|><|user|>c")


@pytest.mark.parametrize("merge", [False, True])
def test_exporting_an_earlier_releases_adapter_adds_it(lora, tmp_path, merge):
    old = shutil.copytree(lora.final, tmp_path / "old")
    write_chat_template(TEMPLATE, old)
    export(old, tmp_path / "out", merge)
    assert plainly(AutoTokenizer.from_pretrained(tmp_path / "out"), CHAT).startswith("<|system|>hi<|end|>")
