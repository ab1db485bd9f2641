"""Runs each `sh` and `python` block of the README, the tutorial and the guides, in the order of its page.

Tiny models stand in for the Hub's, and each job is cut to a few tokens. `make test-manual` runs the real ones in full.
"""

import importlib.util
import io
import os
import re
import runpy
import shlex
import shutil
import string
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from tiny import make_tokenizer, save_model, write_jsonl
from tiny_vlm import save_vlm

import surefoot
from surefoot import api
from surefoot.cli import diagnose
from surefoot.cli.main import main
from surefoot.launch.launcher import launch

pytestmark = pytest.mark.usefixtures("shared_graders")

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
REVIEWS = "movieReviewSnippets_GroundTruth.txt"
TYPED_INTO_CHAT = "Order 512\nThe toaster smells burnt. The lamp is fine. Can you swap it?\n/quit\n"
LIMITS = {
    "batch": {"prompts": 2},
    "rollout": {"samples": 2, "max_tokens": 3},
    "eval": {"rows": 2, "samples": 2, "max_tokens": 3},
}


def blocks_of(page):
    """(the line before it, its language, its text) for each fenced block."""
    text = page.read_text()
    blocks = re.findall(r"^(?=(.*)\n\n```(\w+)\n((?s:.*?))^```$)", text, re.MULTILINE)
    assert 2 * len(blocks) == text.count("```")
    return blocks


@pytest.fixture(scope="module")
def tiny_hub(tmp_path_factory):
    """Folders with the names of the Hub's models, which are found first."""
    hub = tmp_path_factory.mktemp("hub")
    tokenizer = make_tokenizer(characters=string.printable)
    sizes = {"tokenizer": tokenizer, "vocab_size": len(tokenizer), "max_position_embeddings": 10_000}
    smol = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    for name in (*smol, "Qwen/Qwen3-8B", "distilbert/distilgpt2"):
        save_model(hub / name, **sizes)
    judge = hub / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    save_model(judge, classifier=True, id2label={0: "NEGATIVE", 1: "POSITIVE"}, **sizes)
    save_vlm(hub / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    return hub


def at_most(section, limits):
    return section.model_copy(update={name: min(getattr(section, name) or most, most) for name, most in limits.items()})


def launch_briefly(job):
    sections = {name: at_most(getattr(job.config, name), limits) for name, limits in LIMITS.items()}
    return launch(replace(job, config=job.config.model_copy(update=sections | {"steps": 1})))


class BriefTrainer(surefoot.Trainer):
    def sample(self, rows, **options):
        return super().sample(rows, **options | {"max_tokens": 2})


@pytest.fixture
def clone(page, tiny_hub, tmp_path, monkeypatch, request):
    """The working folder of a reader who has the files that the page asks for."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    sums = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(48)]
    write_jsonl(Path("train.jsonl"), sums[:40])
    write_jsonl(Path("test.jsonl"), sums[40:])
    if os.environ.get("SUREFOOT_TEST_MANUAL") and "gpu" not in page.name:
        shutil.copy(request.getfixturevalue("public_data") / "movie_reviews" / REVIEWS, REVIEWS)
        return
    Path(REVIEWS).write_text("".join(f"{n}\t{(-1) ** n * 2}\tfilm {n} is one to see\n" for n in range(1020)))
    shutil.copytree(tiny_hub, ".", dirs_exist_ok=True)
    monkeypatch.setattr(api, "launch", launch_briefly)
    monkeypatch.setattr(diagnose, "launch", launch_briefly)
    monkeypatch.setattr(surefoot, "Trainer", BriefTrainer)


def run_command(words):
    program, *arguments = words
    with pytest.MonkeyPatch.context() as patch:
        if program == "surefoot":
            patch.setattr(sys, "argv", words)
            patch.setattr(sys, "stdin", io.StringIO(TYPED_INTO_CHAT))
            main()
        elif program == "python":
            script = Path(arguments[0]).absolute()
            if "langchain" in script.read_text() and not importlib.util.find_spec("langchain_openai"):
                return  # `make test-agents` installs it.
            patch.setattr(sys, "argv", arguments)
            patch.syspath_prepend(script.parent)
            runpy.run_path(str(script), run_name="__main__")
        elif program == "make":  # These install, or run this very test.
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        else:
            assert words == ["source", ".venv/bin/activate"]


@pytest.mark.parametrize("page", [ROOT / "README.md", TUTORIAL, *GUIDES], ids=lambda page: page.stem)
def test_the_page_can_be_followed(page, clone):
    if page.stem == "coding-agent" and not os.environ.get("SUREFOOT_TEST_MANUAL"):
        pytest.skip("its demonstrations need bubblewrap and take a minute; `make test-manual` runs it")
    for before, language, text in blocks_of(page):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                print(f"$ {line}", flush=True)
                run_command(shlex.split(line, comments=True))
        elif named := re.search(r"Save it as `(.*)`", before):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, {"__name__": "__main__"})
    runs = [surefoot.Run(config.parent) for config in Path("runs").rglob("config.yaml")]
    assert runs
    for run in runs:
        assert run.metrics and run.final.is_dir(), run.path


def test_the_tutorial_shows_its_files_as_they_are():
    shown = {}
    for before, _, text in blocks_of(TUTORIAL):
        if linked := re.search(r"\(\.\./(examples/.*)\).*:$", before):
            shown[ROOT / linked[1]] = text
    assert sorted(file.name for file in shown) == ["grpo.yaml", "rewards.py", "sft.yaml"]
    for file, text in shown.items():
        assert text in file.read_text()
        if file.suffix == ".yaml":
            assert yaml.safe_load(text) == yaml.safe_load(file.read_text())
