"""A large data set is tokenised as it is used, with the result of tokenising it at the start."""

import pytest
from tiny import make_tokenizer, rows_for, settings_for, without_times

import surefoot
from surefoot.config import DataSpec
from surefoot.data import load_data
from surefoot.data.encode import Encoder
from surefoot.data.template import Template
from surefoot.data.token_bounds import TokenBounds, tokens_in


def make_large(monkeypatch):
    monkeypatch.setattr("surefoot.jobs.inputs.LARGE", 20)
    monkeypatch.setattr("surefoot.data.on_demand.FIRST_ROWS", 2)


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_the_same_rows_are_named_and_the_same_steps_taken(llama, tmp_path, monkeypatch, algorithm):
    rows = rows_for(algorithm, 60)
    rows[41]["prompt"] = "c" * 300
    settings = settings_for(llama, algorithm, data=rows, steps=8)
    at_once = surefoot.train(**settings, output=tmp_path / "at once")
    make_large(monkeypatch)
    on_demand = surefoot.train(**settings, output=tmp_path / "on demand")
    assert without_times(on_demand.metrics) == without_times(at_once.metrics)
    warnings = [(run.path / "warnings.jsonl").read_text() for run in (on_demand, at_once)]
    assert warnings[0] == warnings[1] and "(<python>:42)" in warnings[0]
    # It was known by the checksum of all its tokens.
    assert len(surefoot.train(**settings | {"steps": 9}, output=at_once.path).metrics) == 9


def test_the_start_tokenises_few_rows_and_says_how_far_it_is(llama, tmp_path, monkeypatch, capsys):
    make_large(monkeypatch)
    monkeypatch.setattr("surefoot.data.progress.SECONDS", 0)
    monkeypatch.setattr("surefoot.data.progress.MANY_ROWS", 100)
    encoded = []
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    surefoot.train(**settings_for(llama, "sft", rows=3000, steps=1, output=tmp_path))
    said = capsys.readouterr().err
    assert said.startswith("Starting, with 3,000 rows to read.") and "data: 250 rows read" in said
    assert len(encoded) < 1100


def test_no_row_has_more_tokens_than_its_bound():
    turns = [("system", "ab"), ("user", "é" * 9), ("assistant", " c "), ("user", "d"), ("assistant", "abab")]
    chats = [{"messages": [{"role": role, "content": text * n} for role, text in turns]} for n in range(1, 6)]
    data = load_data(DataSpec(name="data", rows=chats + rows_for("sft", 20)), "demonstrations", {}, 0)
    encoder = Encoder(Template(make_tokenizer()), 64, None)
    bounds = TokenBounds(encoder, "demonstration")
    by_bytes = {index: bounds.by_bytes(example) for index, example in enumerate(data.examples)}
    known = [index for index, bound in by_bytes.items() if bound < 1000]
    assert len(known) == 23  # The first row of each shape is tokenised.
    for index, by_tokens in zip(known, bounds.by_tokens([data.examples[index] for index in known]), strict=True):
        assert tokens_in(encoder.encode(data.examples[index], "demonstration")) <= by_tokens <= by_bytes[index]
