"""`surefoot demo`: GRPO on generated word problems, and a summary of what changed."""

from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot import api
from surefoot.cli.problems import last_number, make_problems
from surefoot.config import load_config
from surefoot.config.parse import merge
from surefoot.errors import InputError
from surefoot.reporting.console import printable
from surefoot.runs.folder import Run, as_line, read_lines, samples_file, write_atomically

SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rewards": "surefoot.cli.problems:right_and_finished",
    "steps": 18,
    "batch": {"prompts": 8},
    "rollout": {"samples": 8, "max_tokens": 32, "temperature": 0.8},
}
TRAINING_PROBLEMS = 1200
HELD_OUT_PROBLEMS = 100
SHOWN_PROBLEMS = 3


def run_demo(changes: dict[str, Any]) -> None:
    output = changes.get("output") or f"runs/demo-{load_config(changes).seed}"
    run = api.train(**demo_settings(changes | {"output": output}, Path(output).expanduser()))
    print(printable(_summary(run)))


def demo_settings(changes: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the demo's settings, and writes its problems into `folder` unless a run there has its own."""
    train_file = folder / "problems" / "train.jsonl"
    held_out_file = folder / "problems" / "held-out.jsonl"
    problems = make_problems(load_config(changes).seed, TRAINING_PROBLEMS, HELD_OUT_PROBLEMS)
    try:
        for file, rows in ((train_file, problems.train), (held_out_file, problems.held_out)):
            if not file.exists() or not (folder / "config.yaml").exists():
                write_atomically(file, map(as_line, rows))
    except OSError as error:
        raise InputError(f"output={folder} cannot be written: {error.strerror}. Choose another folder.") from None
    return merge(SETTINGS | {"data": train_file, "eval": {"data": held_out_file}}, changes)


def _summary(run: Run) -> str:
    evaluations = [line for line in run.evaluations if line["data"] == "held-out"]
    if not evaluations:
        return f"The model is in {run.final}"
    first = evaluations[0]
    last = evaluations[-1]
    before = read_lines(samples_file(run.path, first["step"], "held-out"))
    after = read_lines(samples_file(run.path, last["step"], "held-out"))
    lines = []
    for old, new in zip(before[:SHOWN_PROBLEMS], after, strict=False):
        lines.append("")
        lines.append(f"{old['prompt'][-1]['content']}  ({old['answer']})")
        lines.append(f"  before: {_format_answer(old)}")
        lines.append(f"  after:  {_format_answer(new)}")
    return "\n".join(
        [
            *lines,
            "",
            f"Accuracy on {last['prompts']} held-out problems: {_accuracy(before):.0%} before, "
            f"{_accuracy(after):.0%} after {last['step']} steps.",
            "An answer counts if its last number is right and it ends within the length limit.",
            f"  Replies that end in time:  {_share_ended(before):.0%} before, {_share_ended(after):.0%} after",
            f"  Last number right anyway:  {_share_right(before):.0%} before, {_share_right(after):.0%} after",
            "A few steps teach no new arithmetic. What they can teach is to use the sums that the model already knows,",
            "to state the result and to stop. No held-out sum was trained on, but the wordings are the same.",
            f"The model is in {run.final}, and the curves are in {run.path / 'report.html'}",
        ]
    )


def _counts(sample: dict[str, Any]) -> bool:
    """Returns whether a sample ended with the right answer. Its reward is not used, as the user may have changed it."""
    return sample["stop"] == "end" and last_number(sample["completion"]) == sample["answer"]


def _accuracy(samples: list[dict[str, Any]]) -> float:
    return fmean(map(_counts, samples))


def _share_ended(samples: list[dict[str, Any]]) -> float:
    return fmean(sample["stop"] == "end" for sample in samples)


def _share_right(samples: list[dict[str, Any]]) -> float:
    return fmean(last_number(sample["completion"]) == sample["answer"] for sample in samples)


def _format_answer(sample: dict[str, Any]) -> str:
    text = " ".join(sample["completion"].split())
    if sample["stop"] != "end":
        text += " [cut off]"
    if _counts(sample):
        return f"[right] {text}"
    return f"[wrong] {text}"
