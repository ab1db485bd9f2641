"""Sends a run's numbers to experiment trackers. One that fails is dropped with a warning, and the run goes on."""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from os import environ
from pathlib import Path
from typing import Any

from surefoot.errors import first_line, log

Send = Callable[[dict[str, float], int], object]


def _run_id(folder: Path) -> str:
    """The same after a resume."""
    return hashlib.sha256(f"{folder.resolve()}{(folder / '.lock').stat().st_ino}".encode()).hexdigest()[:21]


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
    import mlflow

    if not environ.get("MLFLOW_TRACKING_URI"):
        mlflow.set_tracking_uri(f"sqlite:///{folder.resolve() / 'mlflow.db'}")
    mlflow.set_experiment(environ.get("MLFLOW_EXPERIMENT_NAME", "surefoot"))
    earlier = mlflow.search_runs(filter_string=f"tags.surefoot = '{_run_id(folder)}'", output_format="list")
    with mlflow.start_run(
        earlier[0].info.run_id if earlier else None, run_name=folder.name, tags={"surefoot": _run_id(folder)}
    ):
        if not earlier:
            mlflow.log_params(dict(_flat(settings)))
        yield lambda numbers, step: mlflow.log_metrics(
            {re.sub(r"[^\w./ -]", "_", name): value for name, value in numbers.items()}, step
        )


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
            self.open.pop(name, None)
            advice = f' Install it: pip install ".[{name}]".' if isinstance(error, ImportError) else ""
            log.warning(f"The {name} logger failed, and the run goes on without it. {first_line(error)}.{advice}")


def _flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield from _flat(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]
