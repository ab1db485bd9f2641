"""`optim.lr=auto`, `step_kl`, `flop`, and the warning of a fixed rate that is too low."""

import logging
from statistics import fmean, median

import numpy as np
import pytest
import torch
import transformers
from tiny import ALONE, rows_for, save_model, settings_for, trainer_for
from torch.utils.flop_counter import FlopCounterMode

import surefoot
from surefoot.config import load_config
from surefoot.config.sections import Optim
from surefoot.errors import InputError
from surefoot.learner.optimizer import Optimizer
from surefoot.training import step_kl, step_size
from surefoot.training.step_kl import StepKl

AUTO = {"optim.lr": "auto"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def on_all_tokens(monkeypatch):
    monkeypatch.setattr(step_size, "MEASURED_SHARE", 2.0)
    monkeypatch.setattr(step_size, "SEARCH_SHARE", 2.0)


def steps_of(model, count, **changes):
    with trainer_for(model, **{"steps": count} | changes) as loop:
        return [loop.step(step + 1)[0] for step in range(count)]


def without_rate(model, **changes):
    settings = settings_for(model, **changes)
    del settings["optim"]["lr"]
    return settings


def log_probs(lm, groups):
    parts = []
    for group in groups:
        for trajectory in group.trajectories:
            ids = torch.tensor([*group.prompt, *trajectory.tokens])
            scores = lm(ids[None]).logits[0, :-1].double().log_softmax(1)
            parts.append(scores.gather(1, ids[1:, None])[len(group.prompt) - 1 :, 0])
    return torch.cat(parts).detach()


@pytest.mark.parametrize(
    "changes", [{}, AUTO, {"batch.epochs": 2}, AUTO | {"batch.epochs": 2}, {"batch.tokens": 30}], ids=str
)
def test_step_kl_is_that_between_transformers_models_before_and_after(model, on_all_tokens, changes):
    lm = transformers.AutoModelForCausalLM.from_pretrained(model)
    with trainer_for(model, **changes) as loop:
        metrics, groups = loop.step(1)
        before = log_probs(lm, groups)
        lm.load_state_dict(loop.policy.backbone.lm.state_dict())
    gap = log_probs(lm, groups) - before
    assert metrics["signal"] == metrics["sampled"]
    expected = (gap.exp() - gap - 1).clamp(max=step_kl.MOST_PER_TOKEN).mean().item()
    assert metrics["step_kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_a_rescaled_update_is_the_update_at_that_rate(name):
    def trained(last_rate, rescaled_to):
        torch.manual_seed(0)
        weights = {"matrix": torch.nn.Parameter(torch.randn(5, 3)), "bias": torch.nn.Parameter(torch.randn(3))}
        optimizer = Optimizer(weights, Optim(name=name, weight_decay=0.01), 1.0, ALONE)
        for rate in (0.01, 0.01, last_rate):
            for weight in weights.values():
                weight.grad = torch.randn_like(weight)
            optimizer.step(optimizer.reduce(), rate)
        optimizer.rescale(rescaled_to)
        return weights

    torch.testing.assert_close(trained(0.002, 0.01), trained(0.01, 0.01), rtol=0, atol=1e-6)


@pytest.mark.parametrize("target", [1e-4, 1e-2])
@pytest.mark.parametrize(
    "changes", [{}, {"lora.rank": 1}, {"lora.rank": 8}, {"optim.name": "adafactor"}, {"algorithm": "ppo"}], ids=str
)
def test_auto_meets_its_target_from_the_first_step_on(model, on_all_tokens, changes, target):
    kls = [step["step_kl"] for step in steps_of(model, 12, **AUTO, **changes, **{"optim.target_kl": target})]
    assert target / 2.5 < kls[0] < target * 2.5
    assert target / 3 < median(kls[6:]) < target * 3


def test_no_update_rewrites_more_than_a_tenth_of_loras_first_matrix(model):
    with trainer_for(model, **AUTO, lora={"rank": 1, "alpha": 0.1}) as loop:
        firsts = [weight for name, weight in loop.learner.policy_weights.items() if "q_proj.lora_A" in name]
        size = torch.cat(firsts).square().mean().sqrt().item()
        rates = [loop.step(step)[0]["lr"] for step in (1, 2, 3)]
    assert rates[0] == max(rates) == pytest.approx(size / 10, rel=0.2)


@pytest.mark.parametrize(
    ("changes", "excess"),
    [
        ({}, 10),
        ({"optim.betas": [0.75, 0.999]}, 4),
        ({"optim.betas": [0.99, 0.999]}, 10),
        ({"optim.name": "adafactor"}, 1),
    ],
    ids=str,
)
def test_the_first_update_passes_the_default_target_by_momentum_and_length(model, on_all_tokens, changes, excess):
    (default,) = steps_of(model, 1, **AUTO, **changes, steps=2000)
    (given,) = steps_of(model, 1, **AUTO, **changes, **{"steps": 2000, "optim.target_kl": 1 / 2000})
    excess *= 16 / default["length"]
    assert excess / 1.5 < default["step_kl"] * 2000 < excess * 1.5
    assert 1 / 2.5 < given["step_kl"] * 2000 < 2.5


def test_the_default_starts_near_the_rate_at_which_it_settles(model, on_all_tokens):
    steps = steps_of(model, 24, **AUTO, steps=2000)
    assert 1 / 2 < steps[-1]["lr"] / steps[0]["lr"] < 2
    assert 1 / 2 < 2000 * median(step["step_kl"] for step in steps[12:]) < 2


def test_a_long_run_takes_smaller_steps(model):
    short, long = (steps_of(model, 1, **AUTO, steps=steps)[0]["lr"] for steps in (10, 2000))
    assert 4 < short / long < 10  # The root of 0.02 over 1 / 2000 is 6.3.


def test_a_long_run_reaches_its_target_as_early_as_a_short_one(model):
    settings = AUTO | {"optim.target_kl": 1e-3}
    short, long = ([step["lr"] for step in steps_of(model, 12, **settings, steps=steps)] for steps in (12, 2000))
    assert long == short and long[-1] > 1.5 * long[0]


def test_in_bf16_rounding_does_not_pass_for_movement(model, on_all_tokens):
    """The target lies far below what bf16 can measure."""
    settings = AUTO | {"optim.target_kl": 1e-7}
    exact, rounded = (steps_of(model, 12, **settings, precision=precision) for precision in ("fp32", "bf16"))
    assert 1 / 3 < rounded[-1]["lr"] / exact[-1]["lr"] < 3


@pytest.mark.parametrize(
    ("dtype", "tuning"), [(torch.bfloat16, 0), (torch.float16, 0), (torch.bfloat16, 3e-6)], ids=str
)
def test_in_bf16_the_first_rate_is_that_of_fp32_however_the_weights_were_stored(tmp_path, on_all_tokens, dtype, tuning):
    """The model is wide, so that an update far under bf16's spacing has a KL that bf16 can measure."""

    def store(lm):
        for weight in lm.parameters():
            weight.copy_(weight.to(dtype).float() + tuning * torch.randn_like(weight))

    model = save_model(tmp_path, edit=store, hidden_size=1536, intermediate_size=1536, initializer_range=0.04)
    settings = AUTO | {"optim.target_kl": 0.005}
    exact, rounded = (steps_of(model, 1, **settings, precision=precision)[0]["lr"] for precision in ("fp32", "bf16"))
    assert 0.7 < rounded / exact < 1.4


def test_dithered_weights_round_as_before_and_then_follow_a_small_update():
    stored = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    stored[0] = 0
    tuned = stored.float() * (1 + 2**-10)  # An earlier run's update, which bf16 does not show.
    whole, some_rows = (torch.nn.Parameter(rows.clone()) for rows in (tuned, tuned[100:]))
    Optimizer({"whole": whole, "some_rows": some_rows}, Optim(), 1.0, ALONE).dither()
    assert torch.equal(whole.bfloat16(), stored) and not whole[0].any()
    assert torch.equal(some_rows, whole[100:])
    moved = (whole + 1e-4).bfloat16().double() - stored.double()
    assert moved.mean().item() == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_search_for_a_rate_waits_for_a_step_with_signal(model, precision):
    """The KL loss makes an update of a step without signal, and its gradient is 0 at the start."""
    rows = [row | {"marked": index >= 4} for index, row in enumerate(rows_for("grpo", 8))]
    settings = AUTO | {"rewards": "toy_rewards:scrambled_if_marked", "loss.kl": 0.1, "batch.prompts": 4}
    settings |= {"batch.shuffle": False, "precision": precision}
    idle, late = steps_of(model, 2, **settings, data=rows)
    (prompt,) = steps_of(model, 1, **settings, data=rows[4:])
    assert (idle["signal"], idle["updates"], idle["lr"]) == (0, 1, step_size.FIRST_GUESS)
    assert 1 / 3 < late["lr"] / prompt["lr"] < 3


def test_a_step_with_few_groups_that_teach_is_smaller(model):
    with trainer_for(model, **AUTO) as loop:
        loop.step(1)
        completions = loop.config.batch.prompts * loop.config.rollout.samples
        loop.step_size.begin(2, completions)
        full = loop.step_size.rate
        loop.step_size.begin(2, completions / 4)
        assert loop.step_size.rate == pytest.approx(full / 4)


def test_a_harmful_update_is_taken_back(model, on_all_tokens):
    with trainer_for(model, **AUTO, **{"optim.target_kl": 0.02}) as loop:
        first, _ = loop.step(1)
        loop.step_size.unit_rate *= 300
        second, _ = loop.step(2)
    assert second["step_kl"] < 1.2 * step_size.HARMFUL_KL and second["lr"] < 20 * first["lr"]


def test_a_policy_that_is_sure_of_its_format_keeps_it(model, tmp_path):
    """Only the last letter is open, so the KL per token is small until the rest breaks."""
    rows = [{"prompt": prompt, "completion": f"the answer is {letter}"} for prompt in "cd" for letter in "xy"]
    sft = surefoot.train(**settings_for(model, "sft", data=rows, steps=300, output=tmp_path, **{"optim.lr": 1e-2}))
    changes = {"data": rows[::2], "rollout": {"samples": 16, "max_tokens": 20}, "steps": 6}
    with trainer_for(str(sft.final), **AUTO | changes, rewards=lambda completion: completion.count("x")) as loop:
        texts = [each.text for step in range(1, 4) for group in loop.step(step)[1] for each in group.trajectories]
    assert fmean(text.startswith("the answer is ") for text in texts[32:]) > 0.9 and loop.step_size.ceiling


@pytest.mark.parametrize(
    ("sure", "losses", "others", "change", "is_broken"),
    [(66, [0.95, 0.95, 0.94, 0.18, 0.12], 62, 0.6, False), (244, [7.5] * 8, 9, 0.6, True)],
    ids=["a large update that teaches arithmetic", "a small KL that breaks a command"],
)
def test_only_a_loss_that_the_kl_hides_counts_as_a_broken_habit(sure, losses, others, change, is_broken):
    meter = StepKl.__new__(StepKl)
    meter.before = torch.tensor([-0.01] * sure + [-2.0] * others)
    meter.after = meter.before - torch.tensor(losses + [0.0] * (sure - len(losses)) + [change] * others)
    assert meter.has_broken_habits == is_broken


def test_with_no_rate_given_a_tiny_model_learns(model, tmp_path):
    run = surefoot.train(**without_rate(model, rewards="toy_rewards:share_of_a", steps=20, output=tmp_path))
    rewards = [step["reward"] for step in run.metrics]
    assert run.settings["optim"]["lr"] == "auto"
    assert rewards[0] < 0.1 and np.mean(rewards[-3:]) > 0.5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_auto_resumes_as_if_unbroken(model, tmp_path, precision):
    settings = without_rate(model, steps=6, precision=precision)
    unbroken = surefoot.train(**settings, output=tmp_path / "unbroken")
    surefoot.train(**settings | {"steps": 3}, output=tmp_path / "resumed")
    resumed = surefoot.train(**settings, output=tmp_path / "resumed")
    for name in ("lr", "step_kl", "reward", "flop"):
        assert [step[name] for step in resumed.metrics] == [step[name] for step in unbroken.metrics]


def test_a_resumed_run_keeps_its_rate_until_auto_is_asked_for(model, tmp_path):
    surefoot.train(**settings_for(model, steps=1, output=tmp_path, **{"optim.lr": 1e-6}))
    run = surefoot.train(**without_rate(model, steps=2, output=tmp_path))
    assert [step["lr"] for step in run.metrics] == [1e-6, 1e-6]
    assert [change["name"] for change in run.changes] == ["steps"]
    run = surefoot.train(**settings_for(model, steps=3, output=tmp_path, **AUTO))
    assert run.metrics[-1]["lr"] > 1e-4


def test_defaults_and_refusals(model):
    defaults = {name: load_config({"algorithm": name}).optim.lr for name in ("grpo", "ppo", "dapo", "dpo", "distill")}
    assert defaults == {"grpo": "auto", "ppo": "auto", "dapo": "auto", "dpo": 1e-6, "distill": 1e-5}
    with pytest.raises(InputError, match=r"optim.lr='fast': expected a finite number that is not negative, or auto"):
        load_config({"optim.lr": "fast"})
    with pytest.raises(InputError, match="algorithm=sft has none"):
        surefoot.train(**settings_for(model, "sft", **AUTO))
    with pytest.raises(InputError, match="needs the loop of `train`"):
        surefoot.Trainer(model=model, optim={"lr": "auto"})
    with surefoot.Trainer(model=model, lora={"rank": 2}) as trainer:
        assert trainer.config.optim.lr == pytest.approx(1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("lr", "steps", "warmup", "is_too_low"),
    [(1e-6, 10, 0, True), (3e-3, 10, 0, False), (3e-5, 100_000, 0, False), (3e-3, 10, 9, False)],
)
def test_a_fixed_rate_that_is_too_low_says_so(model, caplog, precision, lr, steps, warmup, is_too_low):
    with caplog.at_level(logging.WARNING, "surefoot"):
        metrics = steps_of(model, 4, steps=steps, precision=precision, optim={"lr": lr, "warmup": warmup})
    assert ("is too low to move the policy" in caplog.text) == is_too_low
    assert metrics[-1]["lr"] == pytest.approx(lr * 4 / max(warmup, 4))


@pytest.mark.parametrize("rank", [0, 2])
def test_flop_of_a_pass_is_what_pytorch_counts_in_its_linear_layers(model, rank):
    lm = transformers.AutoModelForCausalLM.from_pretrained(model)
    with trainer_for(model, "sft", **{"batch.prompts": 1, "lora.rank": rank}) as loop:
        metrics, _ = loop.step(1)
        (group,) = loop.current_data.groups
    (reply,) = group.trajectories
    ids = torch.tensor([[*group.prompt, *reply.tokens]])
    lm.requires_grad_(not rank).get_input_embeddings().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        lm.lm_head(lm.model(ids).last_hidden_state[0, -reply.num_loss_tokens :]).sum().backward()
    pairs = ids.numel() * (ids.numel() + 1) // 2
    attention = 3 * 4 * pairs * lm.config.num_hidden_layers * lm.config.num_attention_heads * lm.config.head_dim
    assert metrics["flop"] == counter.get_flop_counts()["Global"][torch.ops.aten.mm] + attention


def test_flop_counts_sampling_the_reference_the_update_and_the_measurement(model, on_all_tokens):
    with trainer_for(model, **{"loss.kl": 0.1}) as loop:
        metrics, groups = loop.step(1)
        assert metrics["flop"] == (1 + 1 + 3 + 1) * loop.learner.costs["policy"].forward(groups)
