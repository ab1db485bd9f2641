"""The newer losses against TRL's own trainers, on the same tiny model and the same tokens."""

import numpy as np
import pytest
import torch
from tiny import (
    assert_same_tensors,
    load_plain,
    make_tokenizer,
    plain_gradients,
    plain_logprobs,
    rows_for,
    save_model,
    take_step,
    trainer_for,
)
from torch.nn.utils.rnn import pad_sequence

from surefoot.groups import trajectories_of

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


@pytest.fixture
def peer(tmp_path):
    def build(trainer_class, config_class, model, rows, settings, **arguments):
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
        config = config_class(output_dir=tmp_path / "peer", **plain, **settings)
        data = datasets.Dataset.from_list(rows)
        return trainer_class(model, args=config, train_dataset=data, processing_class=make_tokenizer(), **arguments)

    return build


def padded(rows, side="right"):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)


def rollout_inputs(groups):
    prompts = [group.prompt.tolist() for group in groups for _ in group.trajectories]
    completions = [each.tokens.tolist() for each in trajectories_of(groups)]
    return {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(row) for row in prompts], "left"),
        "completion_ids": padded(completions),
        "completion_mask": padded([[1] * len(row) for row in completions]),
    }


def advantages_of(trainer, groups):
    groups, _ = trainer.algorithm.advantages(groups, 1)
    return torch.tensor([each.columns["advantage"][0] for each in trajectories_of(groups)]).float()


def test_kto(llama, peer):
    """At the second step, when the reference point is above 0."""
    rows = [row | {"completion": "cdcd" + row["completion"][:2]} for row in rows_for("kto", 6)]
    with trainer_for(llama, "kto", steps=2, data=rows, loss={"beta": 0.2, "unwanted_weight": 1.5}) as trainer:
        take_step(trainer)
        plain = load_plain(llama)
        plain.load_state_dict(trainer.policy.backbone.lm.state_dict())
        metrics, _, gradients = take_step(trainer, 2)
        groups = trainer.current_data.groups
    examples = []
    for at, group in enumerate(groups):
        example = {"prompt_ids": group.prompt.tolist(), "label": group.example.row["label"]}
        example["completion_ids"] = group.trajectories[0].tokens.tolist()
        example["KL_completion_ids"] = groups[at - 1].trajectories[0].tokens.tolist()
        examples.append(example)
    settings = {"beta": 0.2, "undesirable_weight": 1.5}
    theirs = peer(trl.KTOTrainer, trl.KTOConfig, plain, rows, settings, ref_model=load_plain(llama))
    loss = theirs.compute_loss(plain, theirs.data_collator(examples))
    loss.backward()
    assert metrics["kl"] > 0.1 and metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_orpo(llama, peer):
    """The odds-ratio term alone, since TRL's likelihood term also covers the prompt."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    with trainer_for(llama, "dpo", loss={"preference": "orpo", "beta": 0.3}) as trainer:
        metrics, _, gradients = take_step(trainer)
        groups = trainer.current_data.groups
    plain = load_plain(llama)
    theirs = peer(ORPOTrainer, ORPOConfig, plain, rows_for("dpo", 2), {"beta": 0.3})
    better, worse = torch.stack([each.mean() for each in plain_logprobs(plain, groups)]).view(-1, 2).T
    loss = -better.mean() - theirs.odds_ratio_loss(better, worse)[0].mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


@pytest.mark.parametrize(("divergence", "beta"), [("forward", 0.0), ("js", 0.5), ("reverse", 1.0)])
def test_distillation(divergence, beta, llama, peer, tmp_path):
    teacher = save_model(tmp_path / "teacher", hidden_size=36)
    with trainer_for(llama, "distill", teacher=teacher, rewards=[], distill={"divergence": divergence}) as trainer:
        metrics, groups, gradients = take_step(trainer)
    plain = load_plain(llama)
    arguments = (trl.DistillationTrainer, trl.DistillationConfig, plain, rows_for("grpo", 8), {"beta": beta})
    theirs = peer(*arguments, teacher_model=load_plain(teacher))
    loss = theirs.compute_loss(plain, rollout_inputs(groups))
    loss.backward()
    assert metrics["teacher_kl"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain))


def length(completion):
    return 100.0 * len(completion)


def letters(completion):
    return float(sum(map(str.isalpha, completion)))


def test_gdpo(llama, peer):
    """TRL then divides by the spread of the whole step's advantages, which is one factor for all of them."""
    with trainer_for(llama, "gdpo", rows=2, rewards=[length, letters]) as trainer:
        _, groups, _ = take_step(trainer)
    trajectories = list(trajectories_of(groups))
    ours = advantages_of(trainer, groups)

    def replayed(name):
        return lambda **_: [each.scores[name].value for each in trajectories]

    settings = {"multi_objective_aggregation": "normalize_then_sum", "num_generations": 4, "max_completion_length": 1}
    rewards = [replayed("length"), replayed("letters")]
    theirs = peer(trl.GRPOTrainer, trl.GRPOConfig, llama, rows_for("grpo", 2), settings, reward_funcs=rewards)
    theirs.model.train()
    advantages = theirs._generate_and_score_completions([{"prompt": "c"}] * len(trajectories))["advantages"]
    assert (ours / ours.std()).tolist() == pytest.approx(advantages.tolist(), abs=1e-3)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_masked_importance_sampling(level, llama, peer, monkeypatch):
    """The sampler's log-probs get a little noise, so that some weights lie outside a narrow band."""
    rng = np.random.default_rng(0)

    def with_noise(groups):
        for each in trajectories_of(groups):
            each.columns["sampler"][:] += rng.normal(0, 0.005, len(each.tokens))
        return groups

    with trainer_for(llama, rows=2, loss={"importance": level, "importance_band": [0.99, 1.005]}) as trainer:
        run = trainer.rollouts.run
        monkeypatch.setattr(trainer.rollouts, "run", lambda *arguments: with_noise(run(*arguments)))
        metrics, groups, gradients = take_step(trainer)
    settings = {"vllm_importance_sampling_mode": f"{level}_mask", "num_generations": 4}
    settings |= {"vllm_importance_sampling_clip_min": 0.99, "vllm_importance_sampling_clip_max": 1.005}
    plain = load_plain(llama)
    theirs = peer(trl.GRPOTrainer, trl.GRPOConfig, plain, rows_for("grpo", 2), settings, reward_funcs=lambda **_: None)
    theirs.use_vllm = True  # Only its loss is used, which corrects for no other sampler.
    inputs = rollout_inputs(groups)
    inputs["advantages"] = advantages_of(trainer, groups)
    inputs["sampling_per_token_logps"] = padded([each.columns["sampler"] for each in trajectories_of(groups)])
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    theirs.compute_loss(plain, inputs).backward()
    assert 0.1 < metrics["masked"] < 0.9
    assert_same_tensors(gradients, plain_gradients(plain))
