"""A step's gradient against a plain padded computation, and against the same step planned another way."""

import numpy as np
import pytest
import torch
from tiny import (
    assert_same_tensors,
    column,
    group_of,
    load_plain,
    plain_gradients,
    plain_logprobs,
    save_model,
    take_step,
    tokens_of,
    trainer_for,
)
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

from surefoot.models.model import Model
from surefoot.training.sources import StepData

pytestmark = pytest.mark.usefixtures("shared_graders")

FAMILIES = ["llama", "qwen3", "gpt2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_token_budget_gives_the_same_samples_and_gradient(models, family):
    results = []
    for budget in (4000, 61, 28):  # 28 holds the longest prompt and one completion.
        with trainer_for(
            models(family), batch={"tokens": budget, "recompute": budget == 61}, loss={"kl": 0.1}
        ) as trainer:
            results.append(take_step(trainer))
    for _, groups, gradients in results[1:]:
        assert tokens_of(groups) == tokens_of(results[0][1])
        assert_same_tensors(gradients, results[0][2])


@pytest.mark.parametrize(
    "algorithm", ["sft", "dpo", "reward", "grpo", "dr_grpo", "gspo", "rloo", "cispo", "ppo", "reinforce_pp"]
)
def test_uneven_lengths_in_one_two_and_four_micro_batches(llama, algorithm):
    replies = [[10 + index] * length for index, length in enumerate((1, 2, 9, 30))]
    group = group_of([30, 31], *replies, rewards=[0.9, 0.1, 0.5, 0.3])
    if algorithm == "reward":
        marked = [
            type(each)(each.tokens, np.arange(each.num_loss_tokens) == each.num_loss_tokens - 1, reward=each.reward)
            for each in group.trajectories
        ]
        group = group.with_trajectories(marked)
    results = []
    with trainer_for(llama, algorithm, optim={"lr": 0}) as trainer:
        trainer.source.next_step = lambda step: StepData([group], {})
        trainer.health.check_logprob_gap = lambda *_: None  # These tokens have no sampler's log-probs.
        for budget in (100, 32, 3):
            trainer.learner.runner.budget = budget
            results.append(take_step(trainer)[2])
    for gradients in results[1:]:
        assert_same_tensors(gradients, results[0])


def test_changing_one_packed_sequence_does_not_move_another(llama):
    with trainer_for(llama, "sft") as trainer:
        second = group_of([40, 41], [42, 43, 44])
        scores = [column(trainer, [group_of([30, token], [token] * 5, [33, 34]), second])[1, 0] for token in (31, 32)]
    np.testing.assert_array_equal(*scores)


def test_sft_equals_plain_cross_entropy(llama):
    with trainer_for(llama, "sft") as trainer:
        metrics, _, gradients = take_step(trainer)
    plain = load_plain(llama)
    loss = -torch.cat(plain_logprobs(plain, trainer.inputs.train[0].groups)).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


@pytest.mark.parametrize("kind", ["dpo", "ipo", "simpo"])
def test_preference_losses_equal_their_formulas(llama, kind):
    plain, reference = load_plain(llama), load_plain(llama)
    with trainer_for(llama, "dpo", loss={"preference": kind, "beta": 0.3, "margin": 0.2}) as trainer:
        trainer.step(1)  # So that the policy differs from the reference.
        plain.load_state_dict(trainer.policy.backbone.lm.state_dict())
        metrics, _, gradients = take_step(trainer, 2)
    groups = trainer.inputs.train[0].groups
    logprobs = plain_logprobs(plain, groups)
    if kind != "simpo":
        logprobs = [new - old for new, old in zip(logprobs, plain_logprobs(reference, groups), strict=True)]
    chosen, rejected = torch.stack([own.sum() if kind == "dpo" else own.mean() for own in logprobs]).view(-1, 2).T
    lead = chosen - rejected
    loss = ((lead - 1 / (2 * 0.3)) ** 2 if kind == "ipo" else -logsigmoid(0.3 * lead - 0.2)).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


def test_bradley_terry_on_a_scored_list(tmp_path):
    folder = save_model(tmp_path, classifier=True, num_labels=1)
    answers = [{"answer": text, "score": score} for text, score in [("cd", 3), ("efg", 1), ("h", 1), ("ijk", 0)]]
    with trainer_for(folder, "reward", data=[{"prompt": "q", "answers": answers}], loss={"margin": 0.5}) as trainer:
        metrics, _ = trainer.step(1)
    plain, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), trainer.inputs.tokenizer
    chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": each["answer"]}] for each in answers]
    scores = [plain(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0, 0] for chat in chats]
    losses = [-logsigmoid(scores[a] - scores[b] - 0.5) for a, b in [(0, 1), (0, 2), (0, 3), (1, 3), (2, 3)]]
    assert metrics["loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)


def test_one_allocation_failure_is_retried_with_half_the_budget(llama, monkeypatch, caplog):
    with trainer_for(llama, batch={"tokens": 120}) as trainer:
        expected_metrics, _, expected = take_step(trainer)
    score, calls = Model.score, iter(range(999))

    def failing(*arguments, **options):
        if next(calls) == 1:
            raise torch.OutOfMemoryError("out of memory")
        return score(*arguments, **options)

    with trainer_for(llama, batch={"tokens": 120}) as trainer:
        monkeypatch.setattr(Model, "score", failing)
        metrics, _, gradients = take_step(trainer)
    assert "batch.tokens=60" in caplog.text
    assert_same_tensors(gradients, expected)
    assert metrics["entropy"] == pytest.approx(expected_metrics["entropy"])


def test_bf16_stays_close_to_fp32(llama):
    results = []
    for precision in ("fp32", "bf16"):
        with trainer_for(llama, "sft", precision=precision) as trainer:
            results.append(take_step(trainer)[2])
    assert_same_tensors(results[1], results[0], 0.05)
    with trainer_for(llama, "ppo", precision="bf16") as trainer:
        assert trainer.policy.is_packed and trainer.step(1)[0]["logprob_gap"] < 0.03
