"""Sends a run's numbers and samples to trackers. One that fails is dropped with a warning, and the run goes on."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout, suppress
from os import environ
from pathlib import Path
from typing import Any, Literal, NamedTuple
from uuid import uuid4

from surefoot.errors import Stopped, first_line, log
from surefoot.runs.folder import write_atomically

Table = list[dict[str, Any]]
Send = Callable[[dict[str, float] | Table, int], object]
"""Sends a step's numbers, or a table of its samples."""
Ending = Literal["finished", "stopped", "failed"]


@contextmanager
def _on_ending(report: Callable[[Ending], object]) -> Iterator[None]:
    ending: Ending = "failed"
    try:
        yield
        ending = "finished"
    except (Stopped, KeyboardInterrupt):
        ending = "stopped"
        raise
    finally:
        report(ending)


def _run_id(folder: Path) -> str:
    """Returns the run's tracker id, which stays the same after a resume and differs for a new run in its folder."""
    file = folder / ".tracker-id"
    if not file.exists():
        write_atomically(file, [uuid4().hex])
    return file.read_text()


@contextmanager
def _tensorboard(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    purge_step = 0
    if done:
        purge_step = done + 1
    with SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step, flush_secs=10) as writer:

        def send(record: dict[str, float] | Table, step: int) -> None:
            if isinstance(record, list):  # Indented, it is code to TensorBoard's Markdown.
                writer.add_text("samples", "\n\n".join(f"    {_as_line(row)}" for row in record), step)
                return
            for name, value in record.items():
                writer.add_scalar(name, value, step)

        yield send


@contextmanager
def _wandb(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    import wandb

    run = wandb.init(
        project=environ.get("WANDB_PROJECT", "surefoot"),
        name=folder.name,
        id=_run_id(folder),
        dir=folder,
        config=settings,
        resume="allow",
        settings=wandb.Settings(console="off", x_disable_meta=True),  # Metadata would expose keys in argv.
    )

    def send(record: dict[str, Any] | Table, step: int) -> None:
        if isinstance(record, list):
            record = {"samples": wandb.Table(list(record[0]), [list(row.values()) for row in record])}
        run.log(record | {"step": step})

    with _on_ending(lambda ending: run.finish(exit_code=int(ending != "finished"))):
        run.define_metric("*", step_metric="step")  # wandb's own step cannot rewind on a resume.
        yield send


@contextmanager
def _mlflow(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    # Through a client of our own: mlflow's functions keep their store and run for the whole process.
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve() / 'mlflow.db'}")
    name = environ.get("MLFLOW_EXPERIMENT_NAME", "surefoot")
    experiment = client.get_experiment_by_name(name)
    artifacts = None if environ.get("MLFLOW_TRACKING_URI") else (folder.resolve() / "mlflow").as_uri()
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name, artifacts)
    earlier_runs = client.search_runs([experiment_id], f"tags.surefoot = '{_run_id(folder)}'")
    if earlier_runs:
        run = earlier_runs[0]
    else:
        run = client.create_run(experiment_id, None, {"surefoot": _run_id(folder)}, folder.name)
        client.log_batch(run.info.run_id, params=[Param(key, str(value)) for key, value in _flatten(settings)])

    def send(record: dict[str, float] | Table, step: int) -> None:
        if isinstance(record, list):  # A file for each step, as adding to one would send it all again.
            columns = {name: [row[name] for row in record] for name in record[0]}
            client.log_table(run.info.run_id, columns, f"samples/step-{step:06d}.json")
            return
        now = int(time.time() * 1000)
        metrics = [Metric(re.sub(r"[^\w./ -]", "_", key), value, now, step) for key, value in record.items()]
        client.log_batch(run.info.run_id, metrics)

    client.update_run(run.info.run_id, "RUNNING")
    statuses = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
    with _on_ending(lambda ending: client.set_terminated(run.info.run_id, statuses[ending])):
        yield send


@contextmanager
def _swanlab(folder: Path, settings: dict[str, Any], done: int) -> Iterator[Send]:
    import swanlab

    project = environ.get("SWANLAB_PROJ_NAME", "surefoot")
    own = swanlab.Settings(probe={"runtime": False})  # The probe would expose keys on the command line.
    swanlab.init(
        project=project, experiment_name=folder.name, config=settings, logdir=str(folder / "swanlab"), settings=own
    )

    def send(record: dict[str, Any] | Table, step: int) -> None:
        if isinstance(record, list):
            record = {"samples": [swanlab.Text(_as_line(row)) for row in record]}
        swanlab.log(record, step=step)

    states = {"finished": "success", "stopped": "aborted", "failed": "crashed"}
    with _on_ending(lambda ending: swanlab.finish(state=states[ending], error=f"The run has {ending}.")):
        yield send


def _as_line(row: dict[str, Any]) -> str:
    return "  ".join(f"{name}={value!r}" for name, value in row.items())


OPENERS: dict[str, Callable[[Path, dict[str, Any], int], AbstractContextManager[Send]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
    "swanlab": _swanlab,
}


class _Tracker(NamedTuple):
    send: Send
    cleanup: ExitStack

    def close(self, error: BaseException | None) -> None:
        if error is None:
            self.cleanup.close()
        else:
            self.cleanup.__exit__(type(error), error, error.__traceback__)


class Loggers:
    def __init__(self) -> None:
        self.open: dict[str, _Tracker] = {}

    def start(self, names: Sequence[str], folder: Path, settings: dict[str, Any], done: int) -> None:
        for name in names:
            with self._guard(name):
                cleanup = ExitStack()
                send = cleanup.enter_context(OPENERS[name](folder, settings, done))
                self.open[name] = _Tracker(send, cleanup)

    def send(self, record: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {}
        for name, value in _flatten(record):
            if isinstance(value, int | float) and name != "step":
                numbers[prefix + name] = value
        self._send(numbers, record["step"])

    def send_table(self, table: Table, step: int) -> None:
        self._send(table, step)

    def _send(self, record: dict[str, float] | Table, step: int) -> None:
        for name, tracker in list(self.open.items()):
            with self._guard(name):
                tracker.send(record, step)

    def close(self, error: BaseException | None = None) -> None:
        """Closes each experiment tracker, passing on the `error` that ended the run as if raised inside its `with`."""
        for name in list(self.open):
            with self._guard(name):
                self.open.pop(name).close(error)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # Our stdout carries results.
                yield
        except Exception as error:
            with suppress(Exception), redirect_stdout(sys.stderr):
                self.open.pop(name).close(error)
            advice = ""
            if isinstance(error, ImportError):
                advice = f' Install it: pip install ".[{name}]".'
            log.warning(f"The {name} logger failed, and the run goes on without it. {first_line(error)}.{advice}")


def _flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value
