"""How much of a run's prompts and replies is kept for its report to show."""

from typing import Any

PROMPTS = 4
"""The report shows this many groups of a step, and only their images are stored."""
CHARACTERS = 3000


def as_text(content: Any, limit: int = CHARACTERS) -> str:
    """Formats text or chat turns for display, without the middle if that is over `limit` characters."""
    if isinstance(content, list):
        text = "\n".join(f"[{turn['role']}] {turn['content']}" for turn in content)
    else:
        text = content or ""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - limit} characters left out]\n{text[-half:]}"
