"""Three-stage RLHF with LoRA: SFT on movie reviews, a reward model from human ratings, then PPO, DPO and KTO.

python examples/movie_reviews.py movieReviewSnippets_GroundTruth.txt [--output runs/reviews] [--stages sft reward ppo]

The file has one review per line: id, mean rating from -4 to 4, and sentence, separated by tabs. Run it again to resume.
Each stage's settings are in rlhf/. With no name after --stages, only the data is written.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import yaml

import surefoot

CONFIGS = Path(__file__).parent / "rlhf"
DEFAULT_OUTPUT = Path("runs/reviews")
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENING_WORDS, HELD_OUT = 3, 256
ROLLOUT = {"max_tokens": 24}


def read_reviews(path: Path) -> list[tuple[float, list[str]]]:
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    reviews = [(float(rating), text.split()) for _, rating, text in (line.split("\t", 2) for line in lines if line)]
    random.Random(0).shuffle(reviews)
    return [(rating, words) for rating, words in reviews if OPENING_WORDS + 3 <= len(words) <= 22]


def split(words: list[str]) -> dict[str, str]:
    return {"prompt": " ".join(["Review:", *words[:OPENING_WORDS]]), "completion": " ".join(words[OPENING_WORDS:])}


def pairs(reviews: list[tuple[float, list[str]]]) -> list[dict[str, str]]:
    """A review that people rated positive against one that they rated negative."""
    good, bad = ([" ".join(words) for rating, words in reviews if sign * rating >= 1] for sign in (1, -1))
    return [{"prompt": "Review:", "chosen": a, "rejected": b} for a, b in zip(good, bad, strict=False)]


def labelled(reviews: list[tuple[float, list[str]]]) -> list[dict]:
    """Single reviews, wanted if people rated them positive."""
    clear = [(rating, words) for rating, words in reviews if abs(rating) >= 1]
    return [{"prompt": "Review:", "completion": " ".join(words), "label": rating > 0} for rating, words in clear]


def write_data(reviews: list[tuple[float, list[str]]], folder: Path) -> None:
    held_out = reviews[:1000]
    train = reviews[1000:]
    files = {
        "demonstrations": [split(words) for _, words in train],
        "pairs": pairs(train),
        "held-out-pairs": pairs(held_out),
        "labelled": labelled(train),
        "held-out-labelled": labelled(held_out),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_stage(stage: str, folder: Path) -> surefoot.Run:
    """As its config says, but in `folder`."""
    config = (CONFIGS / f"{stage}.yaml").read_text()
    return surefoot.train(**yaml.safe_load(config.replace(str(DEFAULT_OUTPUT), str(folder))))


def judge(run: surefoot.Run, reviews: list[tuple[float, list[str]]]) -> list[dict[str, str]]:
    """Continues held-out openings, and asks a classifier that no stage has seen."""
    prompts = [{"prompt": split(words)["prompt"]} for _, words in reviews[:HELD_OUT]]
    rewards = {"name": JUDGE, "options": {"label": "POSITIVE"}}
    surefoot.evaluate(model=run, data=prompts, rewards=rewards, rollout=ROLLOUT | {"temperature": 1.0}, output=run)
    samples = [json.loads(line) for line in (run.path / "samples" / "eval-data.jsonl").open()]
    print(f"  {fmean(sample['reward'] > 0 for sample in samples):.0%} of {len(samples)} continuations are positive:")
    for sample in samples[:4]:
        print(f"    {sample['prompt'] + sample['completion']!r}")
    return [
        {"prompt": each["prompt"], "completion": each["completion"].strip()}
        for each in samples
        if each["completion"].strip()
    ]


def kl(run: surefoot.Run, start: Path, samples: list[dict[str, str]]) -> float:
    """Estimated as how much likelier the run's own samples are under it than under the model that it began as."""
    own, before = (surefoot.evaluate(model=model, algorithm="sft", data=samples) for model in (run, start))
    return (before["loss"] - own["loss"]) * own["tokens"] / len(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT)
    parser.add_argument("--stages", nargs="*", default=["sft", "reward", "ppo", "dpo", "kto"])
    arguments = parser.parse_args()
    reviews = read_reviews(arguments.reviews)
    write_data(reviews, arguments.output / "data")
    for stage in arguments.stages:
        run = train_stage(stage, arguments.output)
        print(f"{stage}: {run.final}")
        for last in run.evaluations[-1:]:
            print(f"  {last['score']:.1%} of {last['prompts']} held-out rows are judged right")
        if stage != "reward":
            samples = judge(run, reviews)
        if stage in ("ppo", "dpo", "kto"):
            print(f"  KL from the SFT model: {kl(run, arguments.output / 'sft', samples):.1f} per continuation")


if __name__ == "__main__":
    main()
