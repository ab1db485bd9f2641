"""`surefoot demo`: GRPO on generated word problems, and an account of what changed."""

from pathlib import Path
from statistics import fmean
from typing import Any

from surefoot import api
from surefoot.cli.problems import last_number, make_problems
from surefoot.config import load_config
from surefoot.config.parse import merge
from surefoot.errors import InputError
from surefoot.reporting.console import printable
from surefoot.reporting.folder import Run, as_line, read_lines, samples_file, write_atomically

SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rewards": "surefoot.cli.problems:right_and_finished",
    "steps": 18,
    "batch": {"prompts": 8},
    "rollout": {"samples": 8, "max_tokens": 32, "temperature": 0.8},
    "optim": {"lr": 3e-5, "schedule": "linear"},
}
TRAINING_PROBLEMS, HELD_OUT_PROBLEMS, SHOWN = 1200, 100, 3


def run_demo(changes: dict[str, Any]) -> None:
    output = changes.get("output") or f"runs/demo-{load_config(changes).seed}"
    run = api.train(**demo_settings(changes | {"output": output}, Path(output).expanduser()))
    print(printable(_account(run)))


def demo_settings(changes: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes the problems into `folder`, unless a run there has its own."""
    files = folder / "problems" / "train.jsonl", folder / "problems" / "held-out.jsonl"
    problems = make_problems(load_config(changes).seed, TRAINING_PROBLEMS, HELD_OUT_PROBLEMS)
    try:
        for file, rows in zip(files, problems, strict=True):
            if not file.exists() or not (folder / "config.yaml").exists():
                write_atomically(file, map(as_line, rows))
    except OSError as error:
        raise InputError(f"output={folder} cannot be written: {error.strerror}. Choose another folder.") from None
    return merge(SETTINGS | {"data": files[0], "eval": {"data": files[1]}}, changes)


def _account(run: Run) -> str:
    evaluations = [line for line in run.evaluations if line["data"] == "held-out"]
    if not evaluations:
        return f"The model is in {run.final}"
    first, last = evaluations[0], evaluations[-1]
    before, after = (read_lines(samples_file(run.path, line["step"], "held-out")) for line in (first, last))
    lines = []
    for old, new in list(zip(before, after, strict=False))[:SHOWN]:
        lines += ["", f"{old['prompt'][-1]['content']}  ({old['answer']})"]
        lines += [f"  {when} {_answer(sample)}" for when, sample in (("before:", old), ("after: ", new))]
    ended, right = (
        [fmean(map(test, samples)) for samples in (before, after)]
        for test in (lambda each: each["stop"] == "end", lambda each: last_number(each["completion"]) == each["answer"])
    )
    return "\n".join(
        [
            *lines,
            "",
            f"Accuracy on {last['prompts']} held-out problems: {first['score'] or 0:.0%} before, "
            f"{last['score'] or 0:.0%} after {last['step']} steps.",
            "An answer counts if its last number is right and it ends within the length limit.",
            f"  Replies that end in time:  {ended[0]:.0%} before, {ended[1]:.0%} after",
            f"  Last number right anyway:  {right[0]:.0%} before, {right[1]:.0%} after",
            "A few steps teach no new arithmetic. What they can teach is to use the sums that the model already knows,",
            "to state the result and to stop. No held-out sum was trained on, but the wordings are the same.",
            f"The model is in {run.final}, and the curves are in {run.path / 'report.html'}",
        ]
    )


def _answer(sample: dict[str, Any]) -> str:
    text = " ".join(sample["completion"].split())
    return f"[{'right' if sample['reward'] else 'wrong'}] {text}{'' if sample['stop'] == 'end' else ' [cut off]'}"
