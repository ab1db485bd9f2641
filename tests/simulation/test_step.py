import pytest
from shapes import config_for

from surefoot.config import load_config
from surefoot.jobs.checks.fit import check_fit, planned
from surefoot.simulation.step import Lengths, reply_lengths, simulate_step

BODY = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
HEAD = 151936 * 4096
SLOT = 36 * 2 * 1024 * 2
"""Qwen3-8B's weights in its layers and in its head, and the bytes of a token's keys and values."""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    config_for("8b").save_pretrained(folder)
    return {"model": folder, "lora.rank": 16, "optim.lr": 1e-5, "limits.prompt_tokens": 64, "rollout.max_tokens": 512}


def simulated(settings, mean=512, gpus=1):
    return simulate_step(*planned(load_config(settings), gpus, 80), Lengths(64, mean))


def test_equal_replies_take_what_their_bytes_and_flop_say(settings):
    step = simulated(settings)
    assert (step.sampling.most_rows, step.reply_tokens) == (64, 64 * 512) and 512 <= step.sampling.passes <= 513
    read = 512 * (2 * (BODY + HEAD) + (8 * 64 + 64 * 256) * SLOT)
    assert step.sampling.seconds == pytest.approx(read / 2.8e12 + 512 * 36 * 16 * 2e-6, rel=0.04)
    assert step.update_seconds == pytest.approx(1.1 * 4 * (BODY + HEAD) * (64 * 512 + 8 * 64) / 650e12, rel=0.05)


def test_the_cache_bounds_the_replies_at_once_and_8_bits_double_them(settings):
    small = settings | {"rollout.cache_gb": 1}
    plain, rounded = (simulated(small | {"rollout.precision": precision}).sampling for precision in (None, "fp8"))
    assert 2**30 / SLOT / 576 <= plain.mean_rows < plain.most_rows <= 2**30 / SLOT / 256
    assert rounded.most_rows == pytest.approx(2 * plain.most_rows, abs=2)


def test_carry_draws_the_same_tokens_in_fewer_passes(settings):
    plain, carried = (simulated(settings | {"rollout.carry": carry}, mean=200) for carry in (0, 128))
    assert carried.sampling.passes < 140 < 500 < plain.sampling.passes
    assert carried.sampling.row_passes == pytest.approx(plain.sampling.row_passes, rel=0.05)
    assert carried.update_seconds == plain.update_seconds


def test_a_lag_on_shared_gpus_is_slower_and_the_guide_does_not_advise_it(settings, pytestconfig):
    busy = settings | {"batch.prompts": 16, "rollout.max_tokens": 4096}
    assert simulated(busy | {"rollout.lag": 1}, 3000).seconds > simulated(busy, 3000).seconds
    guide = (pytestconfig.rootpath / "docs/guides/many-gpus.md").read_text().splitlines()
    assert all("vllm.gpus_per_worker" in line for line in guide if "rollout.lag" in line)


@pytest.mark.parametrize("mean", [20, 300, 512])
def test_the_lengths_have_their_mean(settings, mean):
    lengths = reply_lengths(load_config(settings), mean)
    assert lengths.mean() == pytest.approx(mean, rel=0.01) and lengths.max() <= 512


def test_check_gives_a_steps_time_and_the_replies_at_once(settings):
    (time,) = [each.text for each in check_fit(load_config(settings), 2, 80) if each.name == "time"]
    assert time.startswith("Simulated") and "a step takes about 4 s" in time and "up to 32 replies at once" in time
    for changes in ({"algorithm": "sft"}, {"device": "cpu"}):
        assert "time" not in [each.name for each in check_fit(load_config(settings | changes), 1, 800)]
