"""`surefoot.Trainer`, and the hooks of `train`."""

import asyncio

import numpy as np
import pytest
import torch
from tiny import (
    assert_same_tensors,
    load_plain,
    plain_gradients,
    plain_logprobs,
    rows_for,
    settings_for,
    tokens_of,
    trainer_for,
)
from torch.nn.functional import logsigmoid

import surefoot
from surefoot import InputError, RunError, Trainer


def trainer_on(model, **settings):
    return Trainer(model=model, device="cpu", precision="fp32", **settings)


def gradients_of(trainer):
    return {f"policy/{name}": weight.grad.clone() for name, weight in trainer._learner.policy_weights.items()}


def test_advantages_of_one_give_the_gradient_of_sft_and_calls_add_up(llama):
    with trainer_on(llama, rollout={"temperature": 0.5}, batch={"tokens": 40}) as trainer:
        groups = trainer.encode(rows_for("sft", 6))
        metrics = trainer.forward_backward(groups, advantages=[[1.0]] * 6)
        once = gradients_of(trainer)
        trainer.forward_backward(groups, advantages=torch.full((6, 1), 2.0))
        thrice = gradients_of(trainer)
        norm = trainer.optim_step()["grad_norm"]
        assert (
            trainer.forward_backward(groups, advantages=[[0.0]] * 6)["loss"] == trainer.optim_step()["grad_norm"] == 0
        )
    plain = load_plain(llama)
    loss = -torch.cat(plain_logprobs(plain, groups)).mean()
    loss.backward()
    expected = plain_gradients(plain)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(once, expected, 1e-5)
    assert_same_tensors(thrice, {name: 3 * gradient for name, gradient in expected.items()}, 1e-5)
    assert norm == pytest.approx(3 * torch.cat([each.flatten() for each in expected.values()]).norm().item(), rel=1e-5)


def test_a_loss_sees_all_log_probs_whatever_the_budget(llama):
    def loss(log_probs):
        margins = torch.stack([better.sum() - worse.sum() for better, worse in log_probs])
        return -logsigmoid(0.1 * (margins - margins.mean())).mean()

    with trainer_on(llama, batch={"tokens": 30}, reference=True, optim={"lr": 0.01}) as trainer:
        groups = trainer.encode(rows_for("dpo", 4))
        metrics = trainer.forward_backward(groups, loss=loss)
        gradients = gradients_of(trainer)
        trainer.optim_step()
        reference, moved = trainer.log_probs(groups, reference=True), trainer.log_probs(groups)
    plain = load_plain(llama)
    flat = plain_logprobs(plain, groups)
    expected = loss(zip(flat[::2], flat[1::2], strict=True))
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)
    torch.testing.assert_close([each for pair in reference for each in pair], flat, atol=1e-5, rtol=0)
    assert (moved[0][0] - flat[0]).abs().max() > 1e-3


def grpo_steps(trainer, steps):
    history = []
    for _ in range(steps):
        groups = trainer.sample(["c", {"prompt": "de"}], samples=8, max_tokens=5)
        rewards = np.array([[each.text.count("a") / 5 for each in group.trajectories] for group in groups])
        metrics = trainer.forward_backward(groups, advantages=rewards - rewards.mean(1, keepdims=True))
        assert metrics.get("logprob_gap", 0) < 1e-5
        history.append((rewards.mean(), tokens_of(groups), trainer.optim_step()))
    return history


def test_it_learns_in_a_notebook_and_resumes_exactly(llama, tmp_path):
    settings = {"optim": {"lr": 0.02, "schedule": "linear"}, "steps": 30, "rollout": {"temperature": 0.9}}

    async def cell():
        with trainer_on(llama, **settings) as trainer:
            history = grpo_steps(trainer, 12)
            trainer.save(tmp_path / "saved")
            trainer.save(tmp_path / "saved")
            greedy = trainer.sample(["c"], greedy=True, max_tokens=5)
            return history + grpo_steps(trainer, 2), greedy, trainer.log_probs(trainer.encode(rows_for("sft", 1)))

    unbroken, greedy, log_probs = asyncio.run(cell())
    assert unbroken[-1][0] > unbroken[0][0] + 0.4
    with trainer_on(llama, **settings) as trainer:
        trainer.load(tmp_path / "saved")
        assert trainer.step == 12 and grpo_steps(trainer, 2) == unbroken[12:]
        assert trainer.log_probs(trainer.encode(rows_for("sft", 1)))[0][0].equal(log_probs[0][0])
    (exported,) = plain_logprobs(load_plain(tmp_path / "saved"), greedy)
    np.testing.assert_allclose(exported.detach(), greedy[0].trajectories[0].columns["sampler"], atol=1e-5)
    with trainer_on(llama, lora={"rank": 2}) as other, pytest.raises(InputError, match=r"lora\.rank was 0"):
        other.load(tmp_path / "saved")


def test_wrong_use_is_refused_and_loses_nothing(llama, tmp_path):
    for settings, message in [({"loss.kl": 1}, "loss.kl would be ignored"), ({"workers": 2}, "torchrun")]:
        with pytest.raises(InputError, match=message):
            trainer_on(llama, **settings)
    (tmp_path / "notes.txt").write_text("mine")
    with trainer_on(llama) as trainer:
        groups = trainer.encode(rows_for("sft", 2))
        refused = {
            "a list for each group": lambda: trainer.forward_backward(groups, advantages=[1.0, 1.0]),
            "a finite number": lambda: trainer.forward_backward(groups, advantages=[[1.0], [None]]),
            "either advantages or loss": lambda: trainer.forward_backward(groups),
            "computed from the log-probs": lambda: trainer.forward_backward(groups, loss=lambda _: 1.0),
            "Not every row can be used": lambda: trainer.sample(["c", "c" * 300]),
            "no reply": lambda: trainer.encode(["c"]),
            "not a single one": lambda: trainer.sample("cde"),
            "reference=True": lambda: trainer.log_probs(groups, reference=True),
            "did not write": lambda: trainer.save(tmp_path),
            "was not written by": lambda: trainer.load(tmp_path),
        }
        for message, call in refused.items():
            with pytest.raises(InputError, match=message):
                call()
        sampled = trainer.sample(["c"], samples=1, max_tokens=4)
        sampled[0].trajectories[0].columns["sampler"] -= 1
        with pytest.raises(RunError, match="not running the same model"):
            trainer.forward_backward(sampled, advantages=[[1.0]])
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_callback_ends_the_run_as_finished(llama, tmp_path):
    seen = []
    settings = settings_for(llama, "sft", output=tmp_path, eval={"data": rows_for("sft", 1)})
    run = surefoot.train(**settings, steps=9, callbacks=[lambda metrics: metrics["step"] < 2, seen.append])
    assert seen == run.metrics and len(seen) == 2 and run.final.is_dir()
    assert [line["step"] for line in run.evaluations] == [0, 2]
    assert len(surefoot.train(**settings, steps=9).metrics) == 2
    assert len(surefoot.train(**settings, steps=3).metrics) == 3
    with pytest.raises(InputError, match="A callback failed after step 4 with KeyError"):
        surefoot.train(**settings, steps=4, callbacks=[lambda metrics: metrics["nothing"]])


def test_a_reward_can_see_its_whole_group(llama):
    def ranks(completions, prompts):
        if prompts[0] == "short":
            return [1.0]
        return [sorted(completions).index(text) for text in completions]

    rewards = [{"name": ranks, "per_group": True, "weight": 2}, "toy_rewards:constant"]
    with trainer_for(
        llama, rewards=rewards, data=[{"prompt": "c"}, {"prompt": "short"}], batch={"shuffle": False}
    ) as trainer:
        _, (ranked, failed) = trainer.step(1)
    in_order = sorted(ranked.trajectories, key=lambda trajectory: trajectory.text)
    assert [trajectory.reward for trajectory in in_order] == pytest.approx([0.35, 2.35, 4.35, 6.35])
    assert all(each.reward == 0 and "each of 4" in each.scores["ranks"].detail for each in failed.trajectories)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_interrupted_pass_and_a_load_leave_no_gradient_behind(llama, tmp_path, monkeypatch, capsys, precision):
    with Trainer(model=llama, device="cpu", precision=precision, batch={"tokens": 40}, optim={"lr": 0.0001}) as trainer:
        groups = trainer.encode(rows_for("sft", 6))
        advantages = [[1.0]] * 6
        trainer.save(tmp_path)
        trainer.forward_backward(groups, advantages)
        expected = gradients_of(trainer)
        backward = torch.Tensor.backward

        def interrupted(*arguments, **options):
            backward(*arguments, **options)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(torch.Tensor, "backward", interrupted)
            trainer.forward_backward(groups, advantages)
        trainer.forward_backward(groups, advantages)
        assert_same_tensors(gradients_of(trainer), expected, tolerance=1e-7)
        before = trainer.log_probs(groups)[0][0]
        trainer.load(tmp_path)
        assert trainer.optim_step()["grad_norm"] == 0 and torch.equal(trainer.log_probs(groups)[0][0], before)
    assert capsys.readouterr().err.count("are dropped") == 2
