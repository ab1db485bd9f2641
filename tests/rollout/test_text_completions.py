"""The completions API of `serve`, against transformers."""

import json
import signal
import subprocess
import sys

import openai
import pytest
import torch
import transformers
from tiny import load_plain


@pytest.fixture(scope="module")
def client(byte_model):
    command = [sys.executable, "-m", "surefoot", "serve", byte_model, "--port", "0", "precision=fp32", "device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield openai.OpenAI(base_url=server.stdout.readline().strip(), api_key=server.stdout.readline().strip())
        finally:
            server.send_signal(signal.SIGTERM)


def test_log_probs_of_the_prompt_and_the_reply_are_transformers(client, byte_model):
    prompts = [[70, 71, 72, 73], [80]]
    answer = client.completions.create(model="m", prompt=prompts, max_tokens=3, temperature=0, echo=True, logprobs=2)
    model = load_plain(byte_model)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0]
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(1)
        expected = logprobs[range(len(logprobs)), tokens[1:]].tolist()
        assert choice.text == transformers.AutoTokenizer.from_pretrained(byte_model).decode(tokens)
        assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-4)
        likeliest = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
        assert likeliest == pytest.approx(logprobs.max(1).values.tolist(), abs=1e-4)


def test_a_prompt_that_the_model_cannot_read_is_refused(client):
    for prompt in ("", [10**6], "c" * 9000):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="m", prompt=prompt)


def test_lm_eval_scores_it_as_it_does_through_transformers(client, byte_model, tmp_path, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval", reason="lm-eval is not installed; see `make test-agents`")
    rows = [
        {"question": f"What is {n} and {n}?", "choices": [str(n + k) for k in range(4)], "label": n % 4}
        for n in range(8)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"dataset_path": "json", "test_split": "train", "doc_to_text": "question"}
    task["dataset_kwargs"] = {"data_files": str(tmp_path / "rows.json"), "cache_dir": str(tmp_path)}
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "label"}
    write["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False}
    monkeypatch.setenv("OPENAI_API_KEY", client.api_key)
    samples = []
    for kind, arguments in (
        ("hf", {"pretrained": byte_model, "dtype": "float32"}),
        ("local-completions", {"model": byte_model, "base_url": f"{client.base_url}completions"}),
    ):
        tasks = [task | choose, task | write]
        samples.append(lm_eval.simple_evaluate(kind, arguments, tasks=tasks, device="cpu")["samples"])
    for theirs, ours in zip(*(each["choose"] for each in samples), strict=True):
        assert [score for score, _ in ours["filtered_resps"]] == pytest.approx(
            [score for score, _ in theirs["filtered_resps"]], abs=1e-4
        )
    assert [each["filtered_resps"] for each in samples[0]["write"]] == [
        each["filtered_resps"] for each in samples[1]["write"]
    ]
