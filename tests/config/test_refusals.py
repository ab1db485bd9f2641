"""Which ignored settings are refused, and which configs must stay usable although they have some."""

import pytest
import yaml
from tiny import rows_for, settings_for

import surefoot
from surefoot import InputError
from surefoot.api import training_config
from surefoot.config import load_config
from surefoot.config.parse import dump_settings, shown_settings
from surefoot.config.presets import PRESETS
from surefoot.importers import import_script
from surefoot.jobs.requests.request import Request


def checked(algorithm, file=None, **changes):
    return training_config(Request.of(file, settings_for("model", algorithm, **changes)))


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [
        ("sft", "loss.function", "mine.py:loss"),
        ("dpo", "advantage.function", "mine.py:ranks"),
        ("sft", "loss.kl", 0.02),
        ("reward", "loss.beta", 0.5),
        ("reward", "pretrain.data", rows_for("sft", 1)),
        ("dpo", "entropy.weight", 0.1),
        ("sft", "shaping.unfinished", 1),
        ("grpo", "loss.beta", 0.04),
        ("grpo", "critic.lr", 1e-5),
        ("grpo", "entropy.delta", 0.1),
        ("grpo", "loss.kl_in", "reward"),
        ("cispo", "loss.clip_low", 0.1),
        ("ppo", "lora.alpha", 16),
    ],
)
def test_what_would_give_another_result_is_refused(algorithm, name, value):
    with pytest.raises(InputError, match=f"^{name}"):
        checked(algorithm, **{name: value})


def test_a_default_or_a_switch_that_is_turned_off_is_not():
    assert checked("ppo", advantage={"scale": "std"}, loss={"beta": 0.1}).advantage.scale == "std"
    assert checked("sft", lora={"rank": 0, "alpha": 16}).lora.alpha == 16


@pytest.mark.parametrize("first", PRESETS)
def test_a_runs_config_serves_any_other_algorithm(first, tmp_path):
    (tmp_path / "config.yaml").write_text(dump_settings(shown_settings(load_config({"algorithm": first}))))
    for second in PRESETS:
        teacher = "teacher" if second == "distill" else None
        assert checked(second, tmp_path / "config.yaml", teacher=teacher).algorithm == second
    with pytest.raises(InputError, match=r"loss\.kl=0\.3"):
        checked("sft", tmp_path / "config.yaml", loss={"kl": 0.3})


def test_a_class_may_read_any_setting_but_a_function_that_it_never_loads_is_refused(tmp_path):
    file = tmp_path / "own.py"
    file.write_text("class Own:\n    def terms(self):\n        return self.config.loss.function\n")
    own = {"algorithm_class": f"{file}:Own", "loss": {"beta": 2, "function": "mine.py:loss"}, "critic.lr": 0.1}
    assert checked("sft", **own).loss.beta == 2
    with pytest.raises(InputError, match=r"^advantage\.function"):
        checked("grpo", advantage={"function": "mine.py:ranks"}, **own)


def test_an_imported_config_is_accepted(tmp_path):
    flags = "algorithm.adv_estimator=grpo algorithm.lam=1.0 critic.optim.lr=1e-5 actor_rollout_ref.rollout.n=4"
    (tmp_path / "launch.sh").write_text(f"python3 -m verl.trainer.main_ppo {flags}")
    printed, _ = import_script(tmp_path / "launch.sh")
    settings = yaml.safe_load(printed) | {"model": "model", "data": "train.jsonl"}
    assert training_config(Request.of(None, settings)).critic.lr is None and "critic.lr: 1e-05 is left out" in printed
    (tmp_path / "job.yaml").write_text(printed.replace("critic: {}", "critic: {lr: 0.5}"))
    with pytest.raises(InputError, match=r"critic\.lr=0\.5 would be ignored"):
        checked("grpo", tmp_path / "job.yaml")


def test_an_adapter_that_is_trained_further_cannot_get_other_targets(llama, tmp_path):
    def train(model, targets, name):
        lora = {"rank": 2, "targets": targets}
        return surefoot.train(**settings_for(model, "sft", lora=lora, output=tmp_path / name))

    first = train(llama, ["q_proj"], "first")
    assert train(first, ["q_proj"], "second").final.is_dir()
    with pytest.raises(InputError, match="is an adapter of q_proj"):
        train(first, ["v_proj"], "third")
