"""GRPO teaches SmolVLM to count the circles in generated pictures, and not the squares.

python examples/counting.py [--output runs/counting]
"""

import argparse
import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw

import surefoot

QUESTION = "How many circles are there? Answer with one number."
COLOURS = ("red", "blue", "green", "orange", "purple", "black")
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
TRAINING, HELD_OUT = 160, 100


def draw(circles: int, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(image)
    for number, cell in enumerate(rng.sample(range(16), circles + rng.randint(1, 3))):
        left, top = (128 * place + rng.randint(8, 40) for place in divmod(cell, 4))
        (pen.ellipse if number < circles else pen.rectangle)((left, top, left + 80, top + 80), rng.choice(COLOURS))
    return image


def write_rows(folder: Path, name: str, count: int) -> list[dict]:
    rng, rows = random.Random(name), []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        circles, file = 1 + number % 5, (folder / "images" / f"{name}-{number}.png").absolute()
        draw(circles, rng).save(file)
        rows.append({"prompt": QUESTION, "image": str(file), "answer": str(circles)})
    return rows


def write_data(folder: Path) -> None:
    train = write_rows(folder, "train", TRAINING)
    held_out = write_rows(folder, "held-out", HELD_OUT)
    others = random.Random(0).sample(held_out, len(held_out))
    shuffled = [row | {"image": other["image"]} for row, other in zip(held_out, others, strict=True)]
    for name, rows in (("train", train), ("held-out", held_out), ("shuffled", shuffled)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def counted(completion: str, answer: str) -> float:
    """The first number counts, as digits or as a word, so that nothing is gained by learning a format."""
    numbers = re.findall(rf"\d+|\b(?:{'|'.join(WORDS)})\b", completion.lower())
    return float(numbers[:1] in ([answer], [WORDS[int(answer)]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/counting"))
    folder = parser.parse_args().output
    write_data(folder)
    run = surefoot.train(
        Path(__file__).with_suffix(".yaml"),
        data=folder / "train.jsonl",
        rewards=f"{__file__}:counted",
        eval={"data": [folder / "held-out.jsonl", folder / "shuffled.jsonl"]},
        output=folder,
    )
    for name in ("held-out", "shuffled"):
        before, after = (line["score"] for line in run.evaluations if line["data"] == name)
        print(f"{name} pictures: {before:.0%} right before, {after:.0%} after")


if __name__ == "__main__":
    main()
