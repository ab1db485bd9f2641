"""`surefoot sample`, as each worker runs it. It draws what `surefoot eval` would."""

import tempfile
from typing import Any

from surefoot.config import Config
from surefoot.groups import Group, Trajectory
from surefoot.jobs.build import build_components, build_evaluator
from surefoot.jobs.setup import prepare
from surefoot.parallel.exchange import replicate
from surefoot.parallel.world import World


def sample(config: Config, world: World) -> list[dict[str, Any]]:
    """Samples completions, and returns a record for each: its row, with the response."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        prepare(config, world, None if config.vllm.urls else scratch, trains=False) as setup,
    ):
        evaluations = build_evaluator(setup, build_components(setup)).run()
    groups = [group for evaluation in evaluations.values() for group in evaluation.sampled]
    return [_record(group, trajectory) for group in replicate(world, groups) for trajectory in group.trajectories]


def _record(group: Group, trajectory: Trajectory) -> dict[str, Any]:
    example = group.example
    record = dict(example.row)
    if example.gold is not None and "response" in record:  # The row's own reply may have been its gold answer.
        record.setdefault("answer", example.gold)
    record.setdefault("data_source", example.source)  # A reward may be for some sources only.
    record |= {"response": trajectory.text, "finished": trajectory.stop == "end"}
    if trajectory.turns:
        record["turns"] = trajectory.turns
    if trajectory.reward is not None:
        record["reward"] = trajectory.reward
    return record
