"""Writes groups as JSON Lines, one line per completion."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from surefoot.config.sections import Images
from surefoot.data import images
from surefoot.data.rows.messages import UnusableRow
from surefoot.groups import Group, Trajectory
from surefoot.parallel.world import World
from surefoot.redaction import hide_in_message
from surefoot.replies import ToolCall
from surefoot.runs.excerpts import PROMPTS, as_text
from surefoot.runs.folder import as_line, write_atomically

THUMBNAIL_PIXELS = 2**16
SHOWN_TOKENS = 500


def write_samples(path: Path, step: int, groups: Sequence[Group], settings: Images, world: World) -> None:
    """Writes a step's samples. All workers call this: each writes its own groups, and the first joins the parts."""

    def own_lines() -> Iterator[str]:
        for index, group in enumerate(groups):
            if (group.owner or 0) == world.rank:
                yield from map(as_line, _records(step, index, group, path.parent / "images", settings))

    if world.size == 1:
        write_atomically(path, own_lines())
        return
    parts = [path.with_name(f".{path.name}.{rank}") for rank in range(world.size)]
    world.on_all(lambda: write_atomically(parts[world.rank], own_lines()))
    world.on_main(lambda: write_atomically(path, _joined_lines(parts, groups)))


def _joined_lines(parts: Sequence[Path], groups: Sequence[Group]) -> Iterator[str]:
    offsets = [0] * len(parts)
    for group in groups:
        rank = group.owner or 0
        with parts[rank].open("rb") as file:
            file.seek(offsets[rank])
            for _ in range(len(group.trajectories) or 1):
                yield file.readline().decode()
            offsets[rank] = file.tell()
    for part in parts:
        part.unlink()


def _records(step: int, index: int, group: Group, image_folder: Path, settings: Images) -> Iterator[dict[str, Any]]:
    example = group.example
    about = {"step": step, "group": index, "row": example.where, "source": example.source, "prompt": example.prompt}
    about["answer"] = None
    if len(str(example.gold)) < 1000:
        about["answer"] = example.gold
    if example.images and index < PROMPTS:
        about["images"] = _thumbnails(example.images, image_folder, settings)
    if not group.trajectories:
        yield about
    for sibling, trajectory in enumerate(group.trajectories):
        yield about | {"sample": sibling} | _describe(trajectory)


def _describe(trajectory: Trajectory) -> dict[str, Any]:
    record: dict[str, Any] = {"completion": trajectory.text}
    if trajectory.turns:
        record["turns"] = trajectory.turns
    reply = trajectory.reply
    if reply and (reply.reasoning is not None or reply.calls):
        calls = list(map(_describe_call, reply.calls))
        record["reply"] = {"reasoning": reply.reasoning, "answer": reply.answer, "calls": calls}
    record |= {"tokens": trajectory.num_tokens, "stop": trajectory.stop, "reward": trajectory.reward, "rewards": {}}
    if trajectory.failure:
        record["failure"] = trajectory.failure
    for name, score in trajectory.scores.items():
        record["rewards"][name] = {"value": score.value, "status": score.status}
        if score.extras:
            record["rewards"][name]["extras"] = dict(score.extras)
        if score.detail:
            record["rewards"][name]["detail"] = hide_in_message(score.detail)
    return record


def supplied_text(group: Group, misses: Collection[int] | None, decode: Callable[[list[int]], str]) -> dict[str, Any]:
    """Returns a data row's prompt and replies for display. With `misses`, it marks the mispredicted tokens."""
    example = group.example
    shown: dict[str, Any] = {"prompt": as_text(example.prompt)}
    if misses is None:
        return shown | {"replies": [as_text(reply.content) for reply in example.replies]}
    trajectory = group.trajectories[0]
    tokens = trajectory.tokens[trajectory.loss_mask][:SHOWN_TOKENS].tolist()
    missed = set(misses)
    spans = []
    start = 0
    for is_missed, places in groupby(range(len(tokens)), missed.__contains__):
        stop = start + len(list(places))
        # Some tokenizers drop the space at the start of a text, so a run is decoded after the token before it.
        before = decode(tokens[max(0, start - 1) : start])
        spans.append((decode(tokens[max(0, start - 1) : stop]).removeprefix(before), is_missed))
        start = stop
    return shown | {"spans": spans}


def _describe_call(call: ToolCall) -> dict[str, Any]:
    if call.error:
        return {"error": call.error}
    return {"name": call.name, "arguments": call.arguments}


def _thumbnails(sources: Sequence[Any], folder: Path, settings: Images) -> list[str]:
    """Saves thumbnails of the images for the report, and returns their file names."""
    names = []
    for source in sources:
        with suppress(UnusableRow):
            image = images.load(source, settings.updated({"resize_to": THUMBNAIL_PIXELS}))
            names.append(f"{hashlib.sha256(image.tobytes()).hexdigest()[:16]}.jpg")
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / names[-1])
    return names
