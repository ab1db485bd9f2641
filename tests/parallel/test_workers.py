"""One worker against two and three. The workers start once, and do all of worker_cases.py."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache

import expert_cases
import pytest
import torch
import worker_cases
from random_trees import plain_result
from tiny import (
    ALONE,
    assert_close_metrics,
    assert_same_metrics,
    assert_same_tensors,
    load_plain,
    overfitting,
    portable,
)
from torch.distributed.fsdp import FSDPModule
from worker_cases import CASES, SCORERS, SINGLE_CHECK_SIZES, TREE_CASES, TREE_SEEDS, resumable, sizes_for, two_steps

from surefoot import Run, train
from surefoot.jobs import train as jobs
from surefoot.models.backbone import Backbone

pytestmark = pytest.mark.usefixtures("shared_graders")


@pytest.fixture(scope="module")
def folders(models):
    families = [family for family, *_ in [*CASES.values(), *TREE_CASES.values()]]
    return {family: models(family) for family in [*families, *SCORERS, *expert_cases.FAMILIES]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


def run_workers(script, folder, folders):
    """Returns the results by the number of workers."""
    (folder / "models.json").write_text(json.dumps(folders))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script, folder], check=True, timeout=900, env=environment)
    return {int(file.name.removeprefix("results-")): torch.load(file) for file in folder.glob("results-*")}


@pytest.fixture(scope="module")
def results(folder, folders):
    return run_workers(worker_cases.__file__, folder, folders)


@pytest.fixture(scope="module")
def alone(folders):
    return cache(lambda name: two_steps(name, folders, lambda _: ALONE))


def assert_same_steps(got, expected):
    for (metrics, samples, gradients), wanted in zip(got, expected, strict=True):
        assert samples == wanted[1]
        assert_same_tensors(gradients, wanted[2])
        assert_close_metrics(*portable([metrics, wanted[0]]), rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_same_samples_and_gradients(results, alone, name):
    for size in sizes_for(name):
        assert_same_steps(results[size][name], alone(name))


def test_a_loop_of_ones_own(results, folders, folder):
    steps, samples, gradients = worker_cases.own_loop(folders["llama"], ALONE, folder)
    for size in SINGLE_CHECK_SIZES:
        got = results[size]["own loop"]
        assert got[1] == samples
        assert_same_tensors(got[2], gradients, 1e-5)
        for line, wanted in zip(portable(got[0]), portable(steps), strict=True):
            assert line == pytest.approx(wanted, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", TREE_CASES)
def test_a_tree_gives_the_log_probs_and_gradients_of_its_sequences_run_alone(results, folders, name):
    for seed in TREE_SEEDS:
        expected_logprobs, expected_gradients = plain_result(folders[TREE_CASES[name][0]], seed)
        for size in sizes_for(name):
            logprobs, gradients = results[size][name][seed]
            torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-5, rtol=1e-5)
            assert_same_tensors(gradients, expected_gradients, 1e-5)


@pytest.mark.parametrize("size", SINGLE_CHECK_SIZES)
def test_gradients_are_reduced_once_per_update_where_memory_allows(results, size):
    """The model has three units: two layers, and the rest."""
    once, after_every_pass = results[size]["reductions"]
    assert once == 3 < after_every_pass


@pytest.mark.parametrize("size", SINGLE_CHECK_SIZES)
def test_a_worker_holds_only_its_own_groups(results, size):
    assert sorted(results[size]["groups held"]) == [
        list(range(6 // size * rank, 6 // size * (rank + 1))) for rank in range(size)
    ]


def test_the_samples_of_several_workers_are_written_as_those_of_one(results, folder, llama):
    jobs.train(resumable(llama, folder / "samples", 2, "none"), ALONE, lambda: False)
    expected = {path.name: path.read_text() for path in (folder / "samples/samples").iterdir()}
    assert {path.name: path.read_text() for path in (folder / "run-2/samples").iterdir()} == expected


def test_a_nan_gradient_on_one_worker_is_skipped_by_all(results):
    for size in SINGLE_CHECK_SIZES:
        assert results[size]["nan"] == [[("nonfinite", True)] * size] * 2


def test_one_worker_running_out_of_memory_changes_nothing(results, alone):
    assert_same_steps(results[2]["out of memory"], alone("sft none sequence=1"))


@pytest.mark.parametrize("size", SINGLE_CHECK_SIZES)
def test_what_each_shard_mode_divides(results, size):
    share = pytest.approx(1 / size, rel=0.05)
    assert results[size]["held"] == {"none": [1, 1], "optimizer": [share, 1], "full": [share, share]}


@pytest.mark.parametrize("size", SINGLE_CHECK_SIZES)
def test_no_weight_stays_gathered(results, size):
    assert results[size]["left gathered"] == [0, 0, 0]


def test_fsdp_hides_no_method_of_the_backbone():
    """Sharding puts its own class before ours."""
    assert not [name for name in vars(Backbone) if not name.startswith("__") and hasattr(FSDPModule, name)]


def test_corrupt_transfers_are_found_at_the_start(results):
    assert "wrong values from all-to-all on worker 1." in results[3]["corrupted"]


def test_saved_on_two_workers_and_resumed_on_one_and_three(results, folder, llama):
    shutil.copytree(folder / "run-2", folder / "run-1")
    for name in ("run-1", "unbroken"):
        jobs.train(resumable(llama, folder / name, 4, "none"), ALONE, lambda: False)
    unbroken = Run(folder / "unbroken")
    for run in (Run(folder / "run-1"), Run(folder / "run-3-optimizer"), Run(folder / "run-3-full")):
        for got, expected in zip(portable(run.metrics), portable(unbroken.metrics), strict=True):
            assert got == pytest.approx(expected, rel=1e-4, abs=1e-5)
        for name in ("final", "final-ema"):
            assert_same_tensors(*(load_plain(each.path / name).state_dict() for each in (run, unbroken)))


def test_a_run_ends_early_at_the_same_step_on_one_and_two_workers_cut_off_or_not(results, folder, llama):
    """With dropout and a new token."""
    unbroken = train(**overfitting(llama, folder / "early"))
    worker_cases.end_early(llama, ALONE, folder / "early-1")
    for run in (Run(folder / "early-1"), Run(folder / "early-2")):
        assert_same_metrics(run.metrics, unbroken.metrics)
        assert_same_metrics(run.evaluations, unbroken.evaluations)
        assert run.best_step == unbroken.best_step


@pytest.mark.parametrize("size", SINGLE_CHECK_SIZES)
def test_sharded_weights_learn_nothing_from_rounding(results, size):
    assert results[size]["no signal"] == [(0, 0, True)] * 2


@pytest.mark.parametrize("size", [2, 3, 4])
def test_experts_on_other_workers(size, request, folder, folders):
    """Three workers divide four experts as two, two and none. Four are two groups of two."""
    if size < 4:
        found = request.getfixturevalue("results")[size]["experts apart"]
    elif os.environ.get("SUREFOOT_TEST_ALL"):
        found = run_workers(expert_cases.__file__, folder, folders)[size]["experts apart"]
    else:
        pytest.skip("`make test-all` starts four workers")
    for name, (metrics, gradients, held) in found.items():
        expected = expert_cases.gradients(name, folders, lambda _: ALONE)
        assert_close_metrics(*portable([metrics, expected[0]]), rel=1e-4)
        assert_same_tensors(gradients, expected[1], 1e-5)
        assert held == expected[2] // {2: 2, 3: 2, 4: 4}[size] > 0
    runs = [folder / f"experts-{size}", folder / f"experts-{size}-alone"]
    assert len(list(runs[0].glob("final/*.safetensors"))) > 2  # It was written in parts.
    expert_cases.train(folders, runs[1], ALONE, steps=1)
    assert_same_tensors(*(load_plain(run / "final").state_dict() for run in runs))
    for run in runs:
        expert_cases.train(folders, run, ALONE, steps=2)
    assert_same_tensors(*(load_plain(run / "final").state_dict() for run in runs))
