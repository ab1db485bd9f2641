"""Three-stage RLHF with LoRA: SFT on movie reviews, a reward model from human ratings, then PPO, DPO and KTO.

python examples/movie_reviews.py movieReviewSnippets_GroundTruth.txt [--output runs/reviews] [--stages sft reward ppo]

The file has one review per line: id, mean rating from -4 to 4, and sentence, separated by tabs. Run it again to resume.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import surefoot

BASE = "distilbert/distilgpt2"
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


def stage_settings(reviews: list[tuple[float, list[str]]], folder: Path) -> dict[str, dict]:
    held_out, train = reviews[:1000], reviews[1000:]
    demonstrations = [split(words) for _, words in train]
    return {
        "sft": {
            "model": BASE,
            "data": demonstrations,
            "template": "{prompt} {response}",
            "steps": 40,
            "batch": {"prompts": 32},
            "optim": {"lr": 2e-3, "schedule": "linear"},
        },
        "reward": {
            "model": folder / "sft",
            "data": pairs(train),
            "eval": {"data": pairs(held_out)},
            "batch": {"prompts": 16},
            "optim": {"lr": 1e-3, "schedule": "linear"},
        },
        "ppo": {
            "model": folder / "sft",
            "data": [{"prompt": row["prompt"]} for row in demonstrations],
            "rewards": folder / "reward",
            "steps": 30,
            "batch": {"prompts": 48, "updates": 2},
            "rollout": ROLLOUT,
            "loss": {"kl": 0.05},
            "shaping": {"clip": 5},
            "optim": {"lr": 5e-4},
        },
        "dpo": {
            "model": folder / "sft",
            "data": pairs(train),
            "eval": {"data": pairs(held_out)},
            "steps": 50,
            "batch": {"prompts": 16},
            "optim": {"lr": 1e-3, "schedule": "linear"},
        },
        "kto": {
            "model": folder / "sft",
            "data": labelled(train),
            "eval": {"data": labelled(held_out)},
            "steps": 50,
            "batch": {"prompts": 32},
            "optim": {"lr": 1e-3, "schedule": "linear"},
        },
    }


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
    parser.add_argument("--output", type=Path, default=Path("runs/reviews"))
    parser.add_argument("--stages", nargs="+", default=["sft", "reward", "ppo", "dpo", "kto"])
    arguments = parser.parse_args()
    reviews = read_reviews(arguments.reviews)
    settings = stage_settings(reviews, arguments.output)
    for stage in arguments.stages:
        run = surefoot.train(algorithm=stage, output=arguments.output / stage, lora={"rank": 8}, **settings[stage])
        print(f"{stage}: {run.final}")
        for last in run.evaluations[-1:]:
            print(f"  {last['score']:.1%} of {last['prompts']} held-out rows are judged right")
        if stage != "reward":
            samples = judge(run, reviews)
        if stage in ("ppo", "dpo", "kto"):
            print(f"  KL from the SFT model: {kl(run, arguments.output / 'sft', samples):.1f} per continuation")


if __name__ == "__main__":
    main()
