"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from surefoot.errors import STOPPED, InputError, RunError
from surefoot.redaction import hide_in_message
from surefoot.version import __version__

app = typer.Typer(
    help="Post-training for language models: SFT, reward models, DPO, PPO and GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Words = Annotated[list[str] | None, typer.Argument(metavar="[CONFIG.yaml] [key=value ...]", show_default=False)]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)]
File = Annotated[str, typer.Argument(metavar="FILE", show_default=False)]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model, a run or a checkpoint.", show_default=False)]
_TAKES_SETTINGS = {"ignore_unknown_options": True}  # So that `--lr=1` gets our suggestion.


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"surefoot {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(context_settings=_TAKES_SETTINGS)
def demo(settings: Settings = None) -> None:
    """Run GRPO on built-in word problems. Needs no file."""
    from surefoot.cli.demo import run_demo
    from surefoot.config import read_settings

    run_demo(read_settings(settings or []))


@app.command(context_settings=_TAKES_SETTINGS)
def train(words: Words = None) -> None:
    """Train a model. The same command again resumes.

    Example: surefoot train model=HuggingFaceTB/SmolLM2-135M-Instruct data=train.jsonl rewards=math
    """
    from surefoot import api
    from surefoot.jobs.requests.request import Request

    run = api.run_training(Request.of_words(words or []))
    if _is_main_process():
        print(run.final)


@app.command(context_settings=_TAKES_SETTINGS)
def sweep(
    over: Annotated[list[str], typer.Option(metavar="KEY=A,B,C", help="A setting and its values. It may be repeated.")],
    words: Words = None,
) -> None:
    """Train each combination of values, give up the worse early, and print the best run's folder. It resumes."""
    from surefoot.cli.sweep import run_sweep
    from surefoot.jobs.requests.request import Request
    from surefoot.reporting.console import messages_to_stderr

    with messages_to_stderr():
        print(run_sweep(Request.of_words(words or []), over).path)


@app.command(context_settings=_TAKES_SETTINGS)
def check(
    words: Words = None,
    devices: Annotated[int | None, typer.Option(min=1, help="With --gb: only say whether it fits so many.")] = None,
    gb: Annotated[float | None, typer.Option(min=0, help="Memory of each device. No weights or data are read.")] = None,
) -> None:
    """Try briefly all that train would do, and estimate memory and time. Writes no run."""
    from surefoot.cli.diagnose import run_check
    from surefoot.jobs.requests.request import Request

    run_check(Request.of_words(words or []), devices, gb, _is_main_process())


@app.command(context_settings=_TAKES_SETTINGS)
def replay(run: Annotated[Path, typer.Argument(metavar="RUN", show_default=False)], settings: Settings = None) -> None:
    """Run the step that stopped a run again, perhaps with other settings. Changes nothing."""
    from surefoot.cli.diagnose import run_replay
    from surefoot.config import read_settings

    _print_json(run_replay(run, read_settings(settings or [])))


@app.command("eval", context_settings=_TAKES_SETTINGS)
def evaluate(words: Words = None) -> None:
    """Score a model on `data`, or on a training config's held-out rows. Prints one line of JSON, with "score"."""
    from surefoot import api
    from surefoot.jobs.requests.request import Request
    from surefoot.runs.folder import as_line

    result = api.run_evaluation(Request.of_words(words or []))
    if _is_main_process():
        print(as_line(result), end="")


@app.command(context_settings=_TAKES_SETTINGS)
def sample(words: Words = None) -> None:
    """Print each row of `data` with a "response" of the model's, as JSON Lines that `grade` reads."""
    from surefoot import api
    from surefoot.jobs.requests.request import Request

    records = api.run_sampling(Request.of_words(words or []))
    if _is_main_process():
        for record in records:
            _print_json(record)


@app.command(context_settings=_TAKES_SETTINGS)
def chat(model: Model, settings: Settings = None) -> None:
    """Talk to a model in the terminal."""
    from surefoot.cli.chat import run_chat
    from surefoot.config import read_settings

    run_chat(model, read_settings(settings or []))


@app.command(context_settings=_TAKES_SETTINGS)
def serve(
    model: Model,
    settings: Settings = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="SUREFOOT_API_KEY", help="Default: a new one.")
    ] = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, by default on 127.0.0.1. Prints the base URL and the key."""
    from surefoot.config import read_settings
    from surefoot.jobs.serve import run_server

    run_server(model, read_settings(settings or []), port, api_key)


@app.command(context_settings=_TAKES_SETTINGS)
def grade(file: File, settings: Settings = None) -> None:
    """Apply `rewards` to each row's "response", with no model."""
    from surefoot.cli.rows import graded_rows

    for record in graded_rows(file, settings or []):
        _print_json(record)


@app.command(context_settings=_TAKES_SETTINGS)
def inspect(file: File, settings: Settings = None) -> None:
    """Print a file's or a config's rows as they were understood; with model=, also which tokens are trained."""
    from surefoot.cli.rows import inspected_rows

    for record in inspected_rows(file, settings or []):
        _print_json(record)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Fold a LoRA adapter into its base.")] = False,
    best: Annotated[bool, typer.Option("--best", help="The run's best checkpoint, and not its newest.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="bf16|fp16|fp32", help="Default: the base's, unless that rounds the training away."),
    ] = None,
    gguf: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Merge, and add a GGUF file of a type such as f16 or q8_0.")
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload the folder to a private repository on the Hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: a public repository.")] = False,
) -> None:
    """Write a checkpoint as a plain transformers or PEFT folder, with a model card and Ollama's Modelfile."""
    from surefoot.jobs import export as export_job

    export_job.export(run, to, merge, best, dtype=dtype, gguf=gguf, push=push, public=public)
    print(to)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", show_default=False)],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: in the run, or here for several.")] = None,
) -> None:
    """Write report.html, also for a run that is under way. Several runs are compared."""
    from surefoot.reporting.report import write_report

    try:
        print(write_report(runs, to))
    except (OSError, json.JSONDecodeError) as error:
        raise InputError(f"The report cannot be made: {error}.") from None


@app.command()
def compare(runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", show_default=False)]) -> None:
    """Print the settings that differ, each run's best and last scores, and how far they are from the first run's."""
    from surefoot.reporting.comparison import compare_runs
    from surefoot.reporting.console import printable

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 120
    try:
        print(printable(compare_runs(runs).as_text(width)))
    except (OSError, json.JSONDecodeError) as error:
        raise InputError(f"The runs cannot be compared: {error}.") from None


@app.command("import")
def import_(
    file: File,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENT ...]", help="The script's.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable that it expects.")] = None,
    method: Annotated[str | None, typer.Option(metavar="NAME", help="For TRL's YAML: sft, dpo, grpo, ...")] = None,
) -> None:
    """Print a config for a script or YAML of verl, ms-swift, TRL, LLM-Tuning or DeepSpeed-Chat. It is never run."""
    from surefoot.cli.importing import run_import

    run_import(Path(file), env or [], arguments or [], method)


def _print_json(record: object) -> None:
    from surefoot.data.files import jsonable

    line = json.dumps(record, ensure_ascii=False, default=jsonable)
    if not line.isprintable() or sys.stdout.encoding.lower() != "utf-8":
        line = json.dumps(record, default=jsonable)  # Escaped to ASCII.
    print(line)


def _is_main_process() -> bool:
    from surefoot.launch.job import is_under_torchrun

    return not is_under_torchrun() or os.environ["RANK"] == "0"


def main() -> None:
    from surefoot.reporting.console import messages_to_stderr, printable

    try:
        with messages_to_stderr():
            # typer would answer Ctrl-C with a bare exit status.
            if app(prog_name="surefoot", standalone_mode=False) == 130:
                raise RunError(STOPPED)
    except (InputError, RunError) as error:
        if not _is_main_process():
            time.sleep(5)  # The first worker usually has the same error, and torchrun then ends this one.
        try:
            print(f"error: {printable(hide_in_message(str(error)))}", file=sys.stderr, flush=True)
        except OSError:  # Nobody reads it any more, and Python would try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        if isinstance(error, InputError):
            sys.exit(2)
        sys.exit(1)
    except Exception as error:
        if not hasattr(error, "show"):
            raise
        error.show()  # A usage error.
        sys.exit(2)
