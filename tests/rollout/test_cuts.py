"""A cut keeps both ends and is counted, and the default limits fit each other."""

import pytest
import torch
from scripted_turns import play
from tiny import END, favour, make_tokenizer, save_model, trainer_for
from toy_rewards import Wordy
from transformers import AutoModelForSequenceClassification

import surefoot
from surefoot.reporting.metrics import rollout_metrics


def test_under_the_defaults_every_turn_is_taken_and_every_observation_shown(tmp_path):
    model = save_model(tmp_path, edit=favour(END, 0.8), max_position_embeddings=8000)
    with surefoot.Trainer(model=model, environment=Wordy, device="cpu") as trainer:
        (group,) = trainer.sample(["c"], samples=2)
    metrics = rollout_metrics([group])
    assert (metrics["turns"], metrics["reward"], metrics["observations_cut"]) == (8, 8, 16)
    assert group.trajectories[0].turns[1]["content"] == f"start{'c' * 251}...{'c' * 251}final"


def test_a_turn_that_reaches_its_own_limit_ends_the_episode(roomy):
    changes = {"environment": Wordy, "rewards": [], "turns.reply_tokens": 2, "rollout.max_tokens": 2000, "rows": 1}
    with trainer_for(roomy, **changes) as trainer:
        _, (group,) = trainer.step(1)
    assert {(each.num_tokens, each.stop) for each in group.trajectories} == {(2, "length")}


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_always_reads_the_reply(roomy, tmp_path, family):
    tokenizer = make_tokenizer(template=None)
    folder = save_model(tmp_path, family, tokenizer, classifier=True, num_labels=1, max_position_embeddings=16)
    with trainer_for(roomy, rewards=folder, data=[{"prompt": "0123456789" * 3}]) as trainer:
        group, _ = play(trainer, [["cdef"], ["ghij"], ["cdefghijklmnopqrst"]])
    plain = AutoModelForSequenceClassification.from_pretrained(folder)
    for trajectory, read in zip(
        group.trajectories, ["012345456789cdef", "012345456789ghij", "0189cdefghopqrst"], strict=True
    ):
        assert trajectory.reward == pytest.approx(
            plain(torch.tensor([tokenizer(read)["input_ids"]])).logits.item(), abs=1e-5
        )
    assert [share for name, share in rollout_metrics([group]).items() if name.endswith("/cut")] == [1]
