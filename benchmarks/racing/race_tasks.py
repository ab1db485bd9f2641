"""The race's tasks. Every row is generated here, and each task's held-out rows are the same for all seeds."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from race_rewards import add

from surefoot.cli.problems import NAMES, THINGS, make_problems

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAINING_ROWS = 1200
HELD_OUT_ROWS = 64
CITIES = ("Oslo", "Lima", "Cairo", "Delhi", "Paris", "Quito", "Seoul", "Rome", "Accra", "Perth")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
LETTERS = "abcdefgh"

Rows = list[dict]


@dataclass(frozen=True)
class Task:
    rows: Callable[[], tuple[Rows, Rows]]
    """Returns the training rows and the held-out ones."""
    settings: dict
    target: float
    completions: int
    """The budget of a run, which sets its number of steps."""
    rates: tuple[float, ...] = (1e-5, 2e-5, 4e-5, 8e-5)
    """The rates of the baseline's sweep."""
    model: Callable[[Path], str] = field(default=lambda folder: MODEL)


def chat(system: str, user: str) -> list[dict]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def split(make_row: Callable[[random.Random], dict], training: int = TRAINING_ROWS) -> Callable[[], tuple[Rows, Rows]]:
    def rows() -> tuple[Rows, Rows]:
        rng = random.Random(0)
        distinct = {}
        while len(distinct) < training + HELD_OUT_ROWS:
            row = make_row(rng)
            distinct[str(row["prompt"])] = row
        made = list(distinct.values())
        rng.shuffle(made)
        return made[HELD_OUT_ROWS:], made[:HELD_OUT_ROWS]

    return rows


def extraction(rng: random.Random) -> dict:
    sender, receiver = rng.sample(NAMES, 2)
    origin, goal = rng.sample(CITIES, 2)
    day = rng.choice(DAYS)
    note = f"On {day}, {sender} sent {rng.choice(THINGS)} from {origin} to {receiver} in {goal}."
    asked = {"Sender": sender, "Receiver": receiver, "Origin": origin, "Destination": goal, "Day": day}
    name, answer = rng.choice(list(asked.items()))
    return {"prompt": chat("Extract the field.", f"{note} {name}?"), "answer": answer}


def mixed(rng: random.Random) -> dict:
    """A question about numbers: a fifth are solved from the start, two fifths never, and the others can be learned."""
    kind = rng.randrange(5)
    a, b = rng.sample(range(10, 100), 2)
    if kind == 0:
        question, answer = f"x = {a}\nx = {a}\nx = {a}\nWhat is x? Reply only: x = {a}", a
    elif kind == 1:
        question, answer = f"{rng.choice(NAMES)} counts {a - 2}, {a - 1}. Which number is next?", a
    elif kind == 2:
        question, answer = f"Which is larger, {a} or {b}?", max(a, b)
    else:
        a, b = rng.sample(range(100, 1000), 2)
        question, answer = f"What is {a} times {b}?", a * b
    return {"prompt": chat("Answer briefly.", question), "answer": str(answer)}


def large_sum(rng: random.Random) -> dict:
    a, b = (rng.randrange(10**4, 10**5) for _ in range(2))
    question = rng.choice(("What is {} + {}?", "Add {} and {}.", "Find the sum of {} and {}.")).format(a, b)
    return {"prompt": chat("Be exact.", question), "answer": str(a + b), "a": a, "b": b}


def knows_the_tool(folder: Path) -> str:
    """Returns a model that has seen how to call the tool, in every fourth of a few demonstrations."""
    import surefoot

    shown = []
    for number in range(36):
        row = large_sum(random.Random(f"shown {number}"))
        call = {"name": "add", "arguments": {"a": row["a"], "b": row["b"]}}
        use = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": row["answer"]}]
        answer = {"role": "assistant", "content": row["answer"]}
        shown.append({"messages": [*row["prompt"], *use * (number % 4 == 0), answer]})
    output = folder / "knows-the-tool"
    if not (output / "final").exists():
        settings = {"batch": {"prompts": 4, "shuffle": False}, "optim": {"lr": 1e-4, "schedule": "linear"}}
        surefoot.train(model=MODEL, algorithm="sft", data=shown, tools=[add], output=output, **settings)
    return str(output / "final")


def complaint(rng: random.Random) -> dict:
    trouble = rng.choice(("broke", "got lost", "came late", "were stolen", "got wet", "were fakes", "cost too much"))
    text = f"{rng.choice(NAMES)}'s {rng.choice(THINGS)} {trouble} on {rng.choice(DAYS)}."
    return {"prompt": chat("Comment on the news.", text)}


def letters(answer_of: Callable[[str], str]) -> Callable[[random.Random], dict]:
    def row(rng: random.Random) -> dict:
        text = "".join(rng.choices(LETTERS, k=4))
        return {"prompt": text, "answer": answer_of(text)}

    return row


def tiny_model(folder: Path) -> str:
    """Returns a model with random weights, two layers and a token for each letter."""
    import tokenizers
    import torch
    import transformers

    output = folder / "tiny"
    if not (output / "model.safetensors").exists():
        vocabulary = {token: index for index, token in enumerate(["<end>", *string.ascii_lowercase[:15]])}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        core.decoder = tokenizers.decoders.Fuse()
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(output)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=16, eos_token_id=0, initializer_range=0.1, **sizes)
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(output)
    return str(output)


def tiny_task(answer_of: Callable[[str], str], reward: str, tokens: int, target: float) -> Task:
    settings = {"rewards": f"race_rewards:{reward}", "rollout.max_tokens": tokens, "precision": "fp32"}
    settings |= {"template": "{prompt}{response}", "patience": 1000}
    return Task(split(letters(answer_of)), settings, target, 64_000, (1e-4, 3e-4, 1e-3, 3e-3), tiny_model)


REAL = {
    "arithmetic": Task(
        lambda: make_problems(0, TRAINING_ROWS, HELD_OUT_ROWS),
        {"rewards": "surefoot.cli.problems:right_and_finished", "rollout": {"max_tokens": 32, "temperature": 0.8}},
        target=0.8,
        completions=1280,
    ),
    "extraction": Task(split(extraction), {"rewards": "race_rewards:word_f1", "rollout.max_tokens": 16}, 0.7, 2048),
    "mixed": Task(split(mixed), {"rewards": "race_rewards:last_word", "rollout.max_tokens": 16}, 0.45, 2048),
    "tool": Task(
        split(large_sum),
        {"rewards": "race_rewards:last_word", "tools": "race_rewards:add", "rollout.max_tokens": 80, "turns.most": 2},
        target=0.8,
        completions=640,
        model=knows_the_tool,
    ),
    "sentiment": Task(split(complaint, 400), {"rewards": SENTIMENT, "rollout.max_tokens": 16}, 4.0, 1280),
}
KEPT_OUT = ("tool", "sentiment")
"""The tasks that a search for defaults leaves out. Their results have been seen all the same."""
TINY = {
    "tiny-reverse": tiny_task(lambda text: text[::-1], "letters_right", 4, 0.45),
    "tiny-largest": tiny_task(lambda text: max(text) + min(text), "begins_right", 2, 0.45),
}
TASKS = REAL | TINY
