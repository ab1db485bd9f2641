"""Writes groups as JSON Lines, one line per completion."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from surefoot.config.schema import Images
from surefoot.data import images
from surefoot.data.messages import Unusable
from surefoot.groups import Completion, Group
from surefoot.replies import ParsedReply
from surefoot.reporting.folder import as_line, write_atomically
from surefoot.reporting.report import PROMPTS

THUMBNAIL_PIXELS = 2**16


def write_samples(path: Path, step: int, groups: Sequence[Group], settings: Images) -> None:
    lines = []
    for index, group in enumerate(groups):
        example = group.example
        about = {"step": step, "group": index, "row": example.where, "source": example.source, "prompt": example.prompt}
        about["answer"] = example.gold if len(str(example.gold)) < 1000 else None
        if example.images and index < PROMPTS:
            about["images"] = _thumbnails(example.images, path.parent / "images", settings)
        lines += [about | {"sample": at} | _describe(each) for at, each in enumerate(group.completions)] or [about]
    write_atomically(path, map(as_line, lines))


def _describe(completion: Completion) -> dict[str, Any]:
    return {
        "completion": completion.text,
        **({"turns": completion.turns} if completion.turns else {}),
        **_parts(completion.reply),
        "tokens": len(completion.tokens),
        "stop": completion.stop,
        "reward": completion.reward,
        "rewards": {
            name: {"value": score.value, "status": score.status} | ({"detail": score.detail} if score.detail else {})
            for name, score in completion.scores.items()
        },
    }


def _parts(reply: ParsedReply | None) -> dict[str, Any]:
    """Only for a reply that is more than its answer."""
    if reply is None or (reply.reasoning is None and not reply.calls):
        return {}
    calls = [
        {"error": call.error} if call.error else {"name": call.name, "arguments": call.arguments}
        for call in reply.calls
    ]
    return {"reply": {"reasoning": reply.reasoning, "answer": reply.answer, "calls": calls}}


def _thumbnails(sources: Sequence[Any], folder: Path, settings: Images) -> list[str]:
    """For the report, which shows only a step's first prompts."""
    names = []
    for source in sources:
        with suppress(Unusable):
            image = images.load(source, settings.model_copy(update={"resize_to": THUMBNAIL_PIXELS}))
            names.append(f"{hashlib.sha256(image.tobytes()).hexdigest()[:16]}.jpg")
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / names[-1])
    return names
