"""A pair's `margin` column, against TRL's reward trainer."""

import pytest
from tiny import make_tokenizer, rows_for, settings_for, take_step, trainer_for

import surefoot
from surefoot import InputError

MARGINS = [0.0, 0.5, 3, -1.0]
ROWS = [row | {"margin": margin} for row, margin in zip(rows_for("reward", 4), MARGINS, strict=True)]


def first_loss(model, algorithm, rows, **changes):
    with trainer_for(model, algorithm, data=rows, **changes) as trainer:
        return take_step(trainer)[0]["loss"]


def test_the_loss_is_trls(models, tmp_path):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    model = models("llama-scorer")
    as_turns = []
    for row in ROWS:
        turns = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        as_turns.append(row | turns | {"prompt": [{"role": "user", "content": row["prompt"]}]})
    config = trl.RewardConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False)
    rows = datasets.Dataset.from_list(as_turns)
    peer = trl.RewardTrainer(model, args=config, train_dataset=rows, processing_class=make_tokenizer())
    expected = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset))).item()
    assert first_loss(model, "reward", as_turns) == pytest.approx(expected, abs=1e-5)
    as_cells = [row | {"margin": str(row["margin"] or "")} for row in ROWS]
    assert first_loss(model, "reward", as_cells, batch={"tokens": 48}) == pytest.approx(expected, abs=1e-5)


def test_it_is_added_to_the_setting(models):
    model = models("llama-scorer")
    raised = [row | {"margin": row["margin"] + 2} for row in ROWS]
    assert first_loss(model, "reward", ROWS, loss={"margin": 2}) == pytest.approx(first_loss(model, "reward", raised))


def test_dpo_leaves_it_as_trl_does_and_says_so(llama, caplog):
    assert first_loss(llama, "dpo", ROWS) == pytest.approx(0.693147)
    assert caplog.text.count("only algorithm=reward reads `margin`") == 1


@pytest.mark.parametrize("margin", ["wide", float("inf"), [1], True])
def test_one_that_is_no_number_is_refused(llama, margin):
    with pytest.raises(InputError, match="margin is not a finite number"):
        first_loss(llama, "reward", [ROWS[0] | {"margin": margin}])


def test_other_margins_are_other_data(llama, tmp_path):
    surefoot.train(**settings_for(llama, "reward", data=ROWS, steps=1), output=tmp_path)
    with pytest.raises(InputError, match="holds another run"):
        surefoot.train(**settings_for(llama, "reward", data=[*ROWS[:3], ROWS[3] | {"margin": 7}]), output=tmp_path)
