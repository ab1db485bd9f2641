"""Sends a run's numbers to experiment trackers. One that fails is dropped with a warning, and the run goes on."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout, suppress
from os import environ
from pathlib import Path
from typing import Any
from uuid import uuid4

from surefoot.errors import first_line, log
from surefoot.reporting.folder import write_atomically

Send = Callable[[dict[str, float], int], object]


def _run_id(folder: Path) -> str:
    """The same after a resume, and another for a new run in the same place."""
    file = folder / ".tracker-id"
    if not file.exists():
        write_atomically(file, [uuid4().hex])
    return file.read_text()


@contextmanager
def _tensorboard(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1 if done else 0, flush_secs=10) as writer:
        yield lambda numbers, step: [writer.add_scalar(name, value, step) for name, value in numbers.items()]


@contextmanager
def _wandb(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    import wandb

    names = {"project": environ.get("WANDB_PROJECT", "surefoot"), "name": folder.name, "id": _run_id(folder)}
    with wandb.init(
        **names, dir=folder, config=settings, resume="allow", settings=wandb.Settings(console="off")
    ) as run:
        run.define_metric("*", step_metric="step")  # Its own counter cannot go back to a checkpoint.
        yield lambda numbers, step: run.log(numbers | {"step": step})


@contextmanager
def _mlflow(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    # Through a client of our own: mlflow's functions keep their store and run for the whole process.
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve() / 'mlflow.db'}")
    name = environ.get("MLFLOW_EXPERIMENT_NAME", "surefoot")
    known = client.get_experiment_by_name(name)
    experiment = known.experiment_id if known else client.create_experiment(name)
    earlier = client.search_runs([experiment], f"tags.surefoot = '{_run_id(folder)}'")
    run = earlier[0] if earlier else client.create_run(experiment, None, {"surefoot": _run_id(folder)}, folder.name)
    if not earlier:
        client.log_batch(run.info.run_id, params=[Param(key, str(value)) for key, value in _flat(settings)])

    def send(numbers: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        named = [Metric(re.sub(r"[^\w./ -]", "_", key), value, now, step) for key, value in numbers.items()]
        client.log_batch(run.info.run_id, named)

    client.update_run(run.info.run_id, "RUNNING")
    try:
        yield send
    finally:
        client.set_terminated(run.info.run_id)


@contextmanager
def _swanlab(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    import swanlab

    project = environ.get("SWANLAB_PROJ_NAME", "surefoot")
    swanlab.init(project=project, experiment_name=folder.name, config=settings, logdir=str(folder / "swanlab"))
    try:
        yield lambda numbers, step: swanlab.log(numbers, step=step)
    finally:
        swanlab.finish()


OPENERS: dict[str, Callable[[Path, dict[str, Any], int], AbstractContextManager[Send]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
    "swanlab": _swanlab,
}


class Loggers:
    def __init__(self) -> None:
        self.open: dict[str, tuple[Send, ExitStack]] = {}

    def start(self, names: Sequence[str], folder: Path, settings: dict[str, Any], done: int) -> None:
        for name in names:
            with self._guard(name):
                stack = ExitStack()
                self.open[name] = stack.enter_context(OPENERS[name](folder, settings, done)), stack

    def send(self, record: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {
            prefix + name: value for name, value in _flat(record) if isinstance(value, int | float) and name != "step"
        }
        for name, (send, _) in list(self.open.items()):
            with self._guard(name):
                send(numbers, record["step"])

    def close(self) -> None:
        for name in list(self.open):
            with self._guard(name):
                self.open.pop(name)[1].close()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # Ours carries results.
                yield
        except Exception as error:
            with suppress(Exception), redirect_stdout(sys.stderr):
                self.open.pop(name)[1].close()
            advice = f' Install it: pip install ".[{name}]".' if isinstance(error, ImportError) else ""
            log.warning(f"The {name} logger failed, and the run goes on without it. {first_line(error)}.{advice}")


def _flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield from _flat(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]
