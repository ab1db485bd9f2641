"""The sampled completions that the report, the trackers and the terminal show, cut to size."""

import base64
import json
from collections.abc import Callable, Iterator
from itertools import groupby, islice, takewhile
from pathlib import Path
from statistics import median_low
from typing import Any

from surefoot.runs.excerpts import PROMPTS, as_text

STEPS = 24
SAMPLES = 8
FAILED_GROUPS = 2
TURNS = 24
TURN_CHARACTERS = 600


def shown_steps(count: int) -> list[int]:
    """Returns the steps whose samples are shown. Their spacing only ever doubles, so most stay as a run grows."""
    spacing = 1 << ((count - 1) // STEPS).bit_length()
    return sorted({1, *range(spacing, count, spacing), count}) if count else []


def shown_groups(file: Path, has_failures: bool) -> list[dict[str, Any]]:
    """Returns a step's first few groups, and a few more in which an attempt has failed."""
    groups = groups_in(file)
    shown = list(islice(groups, PROMPTS))
    if has_failures:
        shown += islice((samples for samples in groups if any(map(_has_failed, samples))), FAILED_GROUPS)
    return [shown_group(samples, file.parent / "images") for samples in shown]


def groups_in(file: Path) -> Iterator[list[dict[str, Any]]]:
    """Yields a few completions of each prompt in a run's JSON Lines file of samples: the first, and any that failed."""
    with file.open("rb") as lines:
        for _, group in groupby(map(json.loads, lines), lambda sample: sample["group"]):
            samples = list(group)
            yield samples[:SAMPLES] + list(filter(_has_failed, samples[SAMPLES:]))[:1]


def _has_failed(sample: dict[str, Any]) -> bool:
    return "failure" in sample or any(score["status"] != "ok" for score in sample.get("rewards", {}).values())


def sample_table(file: Path) -> list[dict[str, Any]]:
    """Returns a step's first samples as the flat rows of a table."""
    return [as_row(sample) for samples in islice(groups_in(file), PROMPTS) for sample in samples]


def as_row(sample: dict[str, Any]) -> dict[str, Any]:
    rewards = {f"reward/{name}": score["value"] for name, score in sample["rewards"].items()}
    prompt = sample["prompt"]
    turns = sample.get("turns", [])
    if not prompt:  # An agent writes its own, at the start of its turns.
        prompt = list(takewhile(lambda turn: turn["role"] != "assistant", turns))
        turns = turns[len(prompt) :]
    texts = {"prompt": as_text(prompt), "completion": as_text(turns or sample["completion"])}
    return {"step": sample["step"], "row": sample["row"], **texts, "reward": sample["reward"], **rewards}


def quoted(row: dict[str, Any]) -> str:
    """Returns a row of `sample_table` as one short line: the prompt's end, the reply and the rewards."""
    prompt = row["prompt"] if len(row["prompt"]) < 100 else f"…{row['prompt'][-99:]}"
    completion = row["completion"]
    if len(completion) > 240:
        completion = f"{completion[:120]}…{completion[-119:]}"
    rewards = {name: value for name, value in row.items() if name.startswith("reward") and value is not None}
    if len(rewards) == 2:
        rewards = {"reward": row["reward"]} if row["reward"] is not None else rewards
    figures = ", ".join(f"{name.removeprefix('reward/')} {value:.3g}" for name, value in rewards.items())
    return f"{prompt!r} → {completion!r} ({figures or 'no reward'})"


def evidence(file: Path, shows_it: Callable[[dict[str, Any]], float]) -> list[str]:
    """Quotes the two samples of different prompts that show something best, among those with a high reward."""
    graded = [sample for group in islice(groups_in(file), 64) for sample in group if sample["reward"] is not None]
    middle = median_low(sample["reward"] for sample in graded) if graded else 0
    ranked = sorted(graded, key=lambda sample: (sample["reward"] >= middle, shows_it(sample), sample["reward"]))[::-1]
    of_others = [sample for sample in ranked if sample["group"] != ranked[0]["group"]]
    return [quoted(as_row(sample)) for sample in ranked[:1] + (of_others or ranked[1:])[:1]]


def shown_group(samples: list[dict[str, Any]], image_folder: Path) -> dict[str, Any]:
    first = samples[0]
    about = first["row"]
    if first["answer"] is not None:
        about += f" · answer {first['answer']}"
    images = []
    for name in first.get("images", ()):
        thumbnail = image_folder / Path(name).name
        if thumbnail.exists():
            images.append(base64.b64encode(thumbnail.read_bytes()).decode())
    return {
        "prompt": as_text(first["prompt"]),
        "about": about,
        "images": images,
        "samples": [_sample(sample) for sample in samples],
    }


def _sample(line: dict[str, Any]) -> dict[str, Any]:
    shown = {key: line[key] for key in ("reward", "rewards", "stop", "tokens")}
    shown["failed"] = _has_failed(line)
    if "turns" in line:
        turns = line["turns"]
        if len(turns) > TURNS:
            gap = {"role": "", "content": f"[{len(turns) - TURNS} messages left out]"}
            turns = [*turns[: TURNS // 2], gap, *turns[-TURNS // 2 :]]
        shown["turns"] = list(map(_turn, turns))
        if line["completion"] != turns[-1]["content"]:  # An agent's result need not be its last reply.
            shown["turns"].append(_turn({"role": "result", "content": line["completion"]}))
        return shown
    if "reply" not in line:
        shown["text"] = as_text(line["completion"])
        return shown
    reply = line["reply"]
    parts = [reply["answer"]]
    for call in reply["calls"]:
        parts.append(f"[call] {json.dumps(call, ensure_ascii=False)}")
    shown["reasoning"] = as_text(reply["reasoning"])
    shown["text"] = as_text("\n".join(parts).strip())
    return shown


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    parts = [message["content"]]
    for call in message.get("tool_calls", ()):
        parts.append(f"[call] {json.dumps(call['function'], ensure_ascii=False)}")
    return {
        "role": message["role"],
        "fork": message.get("fork"),
        "reasoning": as_text(message.get("reasoning_content"), TURN_CHARACTERS),
        "text": as_text("\n".join(parts).strip(), TURN_CHARACTERS),
    }
