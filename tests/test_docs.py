import re
import shlex
from pathlib import Path

import pytest

from surefoot.config import load_config, read_settings
from surefoot.config.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference()


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []


def test_the_settings_in_every_command_are_valid(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^(?:\.venv/bin/)?surefoot (?:train|eval|demo) (.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        load_config(
            read_settings([word for word in shlex.split(command, comments=True) if "=" in word or Path(word).is_file()])
        )


@pytest.mark.parametrize("size", ["7b", "32b"])
def test_the_large_recipes_are_valid_and_fit_their_budget(size):
    config = load_config(read_settings([str(ROOT / "examples" / "reasoning" / f"{size}.yaml")]))
    assert (config.batch.prompts, config.rollout.samples, config.entropy.target) == (256, 16, 0.2)
    assert sorted({config.max_tokens_at(step + 1) for step in range(config.steps)}) == [8192, 16384, 32768]
    assert config.batch.tokens * config.parallel.sequence >= config.limits.prompt_tokens + config.longest_completion
