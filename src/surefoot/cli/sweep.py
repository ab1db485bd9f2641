"""`surefoot sweep`: a run for each combination of some settings' values, of which the worse are given up early."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.api import training_config
from surefoot.config import Config, read_settings
from surefoot.config.parse import merge, settings_matching, shown_settings
from surefoot.errors import InputError, RunError, log
from surefoot.jobs.requests.request import Request
from surefoot.jobs.resuming.definition import LEAVE_THE_RESULT
from surefoot.launch.job import Job, is_under_torchrun
from surefoot.launch.launcher import launch
from surefoot.redaction import hide_secrets
from surefoot.reporting.comparison import compare_runs
from surefoot.runs.folder import DIAGNOSIS, Run, write_atomically
from surefoot.runs.stored import MANIFEST

MOST_RUNS = 256
MOST_HALVINGS = 3
DEFAULT_EVALUATION = {"holdout": 0.1, "rows": 200}
_AFTER_STEP_0 = (
    "steps epochs optim.* batch.* advantage.* entropy.* critic.* shaping.* pretrain.* rollout.samples rollout.lag "
    "rollout.carry rollout.drop_constant rollout.refill lora.rank lora.alpha lora.targets lora.dropout"
)
"""The settings that cannot change the evaluation before training."""


@dataclass(frozen=True)
class Entrant:
    values: dict[str, str]
    config: Config

    @property
    def run(self) -> Run:
        return Run(self.config.output or "")

    @property
    def start(self) -> dict[str, str]:
        """The swept values on which the run's evaluation before training depends."""
        later = settings_matching(f"{_AFTER_STEP_0} loss.*" if self.config.online else _AFTER_STEP_0)
        return {key: value for key, value in self.values.items() if key not in later}

    def step_at(self, share: float) -> int:
        """Returns the step at which the run has done this share of its length, or 0 if it has saved nothing."""
        for checkpoint in self.run.checkpoints.values():
            return math.ceil(share * json.loads((checkpoint / MANIFEST).read_bytes())["state"]["steps"])
        return 0

    def has_reached(self, share: float) -> bool:
        run = self.run
        step = self.step_at(share)
        if run.final.exists() or (run.path / DIAGNOSIS).exists():
            return True
        is_evaluated = any(evaluation["step"] == step for evaluation in run.evaluations)
        return share < 1 and is_evaluated and 0 < step <= max(run.checkpoints)

    def score_at(self, share: float) -> float:
        """Returns the run's signed `eval.metric` after a share of its length: its last, or its best with patience."""
        run = self.run
        last = self.step_at(share)
        scores = [score for step, score in run.ranking.signed_scores.items() if step <= last]
        has_failed = (run.path / DIAGNOSIS).exists() and len(run.metrics) <= max(last, 1)
        if has_failed or not scores:
            return -math.inf
        return max(scores) if self.config.eval.patience else scores[-1]


def run_sweep(request: Request, over: Sequence[str]) -> Run:
    """Trains the sweep's runs in rounds, each twice as long as the last and for the better half. Returns the best."""
    if is_under_torchrun():
        raise InputError("A sweep starts its own workers. Run it without torchrun, and give `workers` or `cluster`.")
    folder = Path(request.settings.get("output") or "runs/sweep").expanduser()
    grid = _read_grid(over)
    entrants = _entrants(request, grid, folder)
    _refuse_incomparable(entrants, grid)
    _claim(folder, entrants[0].config, grid)
    remaining = entrants
    for halvings in range(min(MOST_HALVINGS, math.ceil(math.log2(len(entrants)))), -1, -1):
        share = 2.0**-halvings
        for entrant in remaining:
            _train(entrant, share, entrants)
        remaining = _better_half(remaining, share, folder)
    best = remaining[0]
    begun = [each.run.path for each in entrants if each is not best and (each.run.path / "metrics.jsonl").exists()]
    for line in compare_runs([best.run.path, *begun]).as_text().splitlines():
        log.info(line)
    return best.run


def _read_grid(over: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for word in over:
        key, _, text = word.partition("=")
        values = list(dict.fromkeys(re.findall(r"(?:\[[^]]*]|{[^}]*}|[^,])+", text)))
        if not key or len(values) < 2:
            raise InputError(f"--over {word} needs a setting and several values, as in --over optim.lr=1e-5,3e-5,1e-4.")
        if key in grid:
            raise InputError(f"--over names {key} twice. Give all its values in one list.")
        grid[key] = values
    if (count := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise InputError(f"That sweep has {count:,} runs, and the most is {MOST_RUNS}. Give fewer values.")
    return grid


def _entrants(request: Request, grid: dict[str, list[str]], folder: Path) -> list[Entrant]:
    """Returns the sweep's runs, after checking the settings of each as `train` would."""
    shared = request.beside
    evaluation = request.settings.get("eval") or {}
    if not (evaluation.get("data") or evaluation.get("holdout") or request.settings.get("resume_from")):
        log.info("Runs are ranked on held-out rows, so a tenth of the rows is set aside, and at most 200 are scored.")
        shared = merge(shared, {"eval": DEFAULT_EVALUATION | evaluation | {"holdout": DEFAULT_EVALUATION["holdout"]}})
    entrants = {}
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        words = [f"{key}={value}" for key, value in values.items()]
        name = re.sub(r"[^\w.,=+-]+", "_", ",".join(hide_secrets(words)))[-120:]
        while name in entrants:
            name += "_"
        beside = merge(shared, read_settings(words, takes_file=False)) | {"output": str(folder / name)}
        entrants[name] = Entrant(values, training_config(Request(beside, request.file, request.in_file)))
    return list(entrants.values())


def _refuse_incomparable(entrants: Sequence[Entrant], grid: dict[str, list[str]]) -> None:
    config = entrants[0].config
    metric = config.eval.metric
    changing = "eval.* output"
    if "reward/" not in metric:
        changing += " rewards environment"
    if metric.endswith("loss"):
        changing += " algorithm loss.*"
    if not config.eval.data:
        changing += " data"
    if len({entrant.config.method for entrant in entrants}) > 1:
        changing += " algorithm"
    for key in grid:
        if key in settings_matching(changing):
            raise InputError(
                f"--over {key} changes what eval.metric={metric} measures, so the runs could not be ranked. Rank them "
                "by something that they share: the same eval.data, and an eval.metric such as reward/NAME."
            )


def _claim(folder: Path, config: Config, grid: dict[str, list[str]]) -> None:
    """Records the settings that a sweep's runs share, and refuses a folder that holds a sweep with others."""
    free = {*settings_matching(LEAVE_THE_RESULT), *grid}
    shared: dict[str, Any] = {"over": sorted(grid)}
    for name, value in shown_settings(config).items():
        parts = value if isinstance(value, dict) else {"": value}
        shared |= {f"{name}.{key}".rstrip("."): part for key, part in parts.items()}
    shared = {name: value for name, value in shared.items() if name not in free}
    file = folder / "sweep.json"
    if (folder / "config.yaml").exists():
        raise InputError(f"output={folder} holds a run. Give the sweep a folder of its own.")
    if file.exists() and any(folder.glob("*/checkpoints/step-*")):
        before = json.loads(file.read_bytes())
        changed = [name for name, value in shared.items() if before.get(name, value) != value]
        if changed:
            raise InputError(f"output={folder} holds a sweep with another `{changed[0]}`. Choose another folder.")
    try:
        write_atomically(file, [json.dumps(shared, indent=1)])
    except OSError as error:
        raise InputError(f"output={folder} cannot be written: {error.strerror}. Choose another folder.") from None


def _train(entrant: Entrant, share: float, entrants: Sequence[Entrant]) -> None:
    if entrant.has_reached(share):
        return
    options: dict[str, Any] = {"pause_share": share}
    for other in entrants:
        if other.start == entrant.start and other.run.checkpoints:
            options["evaluated_like"] = other.run.path.absolute()
    log.info(f"{entrant.run.path.name}, to {share:.0%} of its steps:")
    try:
        launch(Job("train", entrant.config, options))
    except RunError as error:
        if not (entrant.run.path / DIAGNOSIS).exists():
            raise
        log.warning(f"{entrant.run.path.name} has failed: {error}")


def _better_half(entrants: Sequence[Entrant], share: float, folder: Path) -> list[Entrant]:
    """Returns the runs that go on, best first. One that ties with the last of them goes on too."""
    scores = [entrant.score_at(share) for entrant in entrants]
    if max(scores) == -math.inf:
        raise RunError(f"No run of the sweep has a score. The reasons are above, and in {folder}/*/{DIAGNOSIS}.")
    ranked = sorted(zip(scores, entrants, strict=True), key=lambda pair: -pair[0])
    cut = ranked[(len(ranked) - 1) // 2][0]
    kept = [entrant for score, entrant in ranked if score >= cut and score > -math.inf]
    if share < 1 and len(kept) < len(ranked):
        log.info(f"Given up: {', '.join(entrant.run.path.name for _, entrant in ranked[len(kept) :])}")
    return kept
