"""The sampled completions that the report shows, cut to size."""

import base64
import json
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from surefoot.runs.excerpts import PROMPTS, as_text
from surefoot.runs.folder import step_of

STEPS = 24
SAMPLES = 8
TURNS = 24
TURN_CHARACTERS = 600


def shown_rollouts(run: Path) -> list[dict[str, Any]]:
    shown = []
    for file in _evenly_spaced(sorted(run.glob("samples/step-*.jsonl")), STEPS):
        groups = [shown_group(samples, file.parent / "images") for samples in islice(groups_in(file), PROMPTS)]
        shown.append({"step": step_of(file), "groups": groups})
    return shown


def groups_in(file: Path) -> Iterator[list[dict[str, Any]]]:
    """Yields the first few sampled completions of each prompt in a run's JSON Lines file of samples."""
    with file.open("rb") as lines:
        for _, samples in groupby(map(json.loads, lines), lambda sample: sample["group"]):
            yield list(islice(samples, SAMPLES))


def _evenly_spaced(items: list[Path], count: int) -> list[Path]:
    if len(items) <= count:
        return items
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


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
