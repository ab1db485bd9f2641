import re
import shlex
import shutil
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from tiny import rows_for, save_model, write_jsonl
from tiny_vlm import noise

from surefoot.cli.demo import SETTINGS as DEMO_SETTINGS
from surefoot.cli.main import main
from surefoot.config import load_config, read_settings
from surefoot.config.parse import merge
from surefoot.config.reference import reference

pytestmark = pytest.mark.usefixtures("shared_graders")

ROOT = Path(__file__).parents[1]
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# test_manual.py runs the tutorial and the guides.
PAGES = [
    page for page in sorted(ROOT.glob("docs/**/*.md")) if page.name != "tutorial.md" and page.parent.name != "guides"
]


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference()


def test_links_lead_somewhere():
    links = [(page, link) for page in ALL_PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page.name, link)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
            page.name,
            link,
        )


def write_what_the_manual_names(model):
    problems = [row | {"answer": "4"} for row in rows_for("grpo", 3)]
    for name in ("train", "prompts"):
        write_jsonl(Path(f"{name}.jsonl"), problems)
    for name in ("problems", "aime24"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(problems), f"{name}.parquet")
    write_jsonl(Path("tasks.jsonl"), [{"question": "c", "answer": "4"}])
    write_jsonl(Path("chats.jsonl"), rows_for("sft", 3))
    write_jsonl(Path("test.jsonl"), rows_for("sft", 6)[3:])
    write_jsonl(Path("pairs.jsonl"), rows_for("dpo", 220))
    noise(0).save("chart.png")
    write_jsonl(Path("charts.jsonl"), [problems[0] | {"image": "chart.png"}])
    Path("faq.csv").write_text("Ask,Reply\nc,d\n")
    Path("reviews.tsv").write_text("1\t2.5\tgood film\n2\t-1.5\tbad film\n")
    Path("launch.sh").write_text(
        f"swift rlhf --rlhf_type grpo --model {model} --dataset train.jsonl --reward_funcs format"
    )
    Path("job.yaml").write_text(f"model: {model}\ndata: train.jsonl\nrewards: exact\n")
    snippets = (
        re.findall(r"```python\n((?:def|async def|class) .*?)```", page.read_text(), re.DOTALL) for page in PAGES
    )
    Path("mine.py").write_text("\n\n".join(code for own in snippets for code in own))
    shutil.copytree(ROOT / "examples", "examples")


def test_the_commands_in_the_manual_run(models, tmp_path, monkeypatch, capsys):
    """As written, but on tiny models and for one short step. Those that need vLLM or real data are only validated."""
    monkeypatch.chdir(tmp_path)
    model = save_model(tmp_path / "tiny", max_position_embeddings=2000)
    write_what_the_manual_names(model)
    text = "\n".join(page.read_text() for page in sorted(PAGES, key=lambda page: page.name != "algorithms.md"))
    up_to_a_redirection = r"^surefoot (\w+) (.*?)(?: >|#|$)"
    commands = re.findall(up_to_a_redirection, text.replace("\\\n", " "), re.MULTILINE)
    assert len(commands) > 20
    for number, (name, line) in enumerate(commands):
        words = [
            re.sub("^(model|teacher)=(?!runs/).*", rf"\1={models('idefics3') if 'VLM' in word else model}", word)
            for word in shlex.split(line)
        ]
        if name in ("serve", "chat"):  # They never end. Their own tests run them.
            continue
        if name == "demo" or "vllm" in line or "examples/reasoning" in line:
            load_config(merge(DEMO_SETTINGS if name == "demo" else {}, read_settings(words)))
            continue
        if name in ("train", "eval", "check", "sample", "sweep"):
            words += ["steps=1", "rollout.max_tokens=3", *[f"output=runs/{number}"] * Path("runs/grpo").exists()]
        monkeypatch.setattr(sys, "argv", ["surefoot", name, *words])
        try:
            main()
        except SystemExit:
            pytest.fail(f"surefoot {name} {line}: {capsys.readouterr().err}")


def test_the_manual_shows_the_example_algorithm_as_it_is():
    assert (ROOT / "examples" / "orpo.py").read_text().partition("\n\n")[2] in (
        ROOT / "docs" / "architecture.md"
    ).read_text()


@pytest.mark.parametrize("size", ["7b", "32b"])
def test_the_large_recipes_are_valid_and_fit_their_budget(size):
    config = load_config(read_settings([str(ROOT / "examples" / "reasoning" / f"{size}.yaml")]))
    assert (config.batch.prompts, config.rollout.samples, config.entropy.target) == (256, 16, 0.2)
    assert sorted({config.max_tokens_at(step + 1) for step in range(config.steps)}) == [8192, 16384, 32768]
    assert config.batch.tokens * config.parallel.sequence >= config.limits.prompt_tokens + config.longest_completion
