"""Gives SmolLM2 a chat template that opens <think>, and teaches it to think and then answer (SFT, then GRPO).

python examples/thinking.py [--output runs/thinking]
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import surefoot
from surefoot.cli.problems import make_problems

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Like many reasoning models' templates, it opens the thinking when it asks, and drops it from finished turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def save_with_template(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(BASE).save_pretrained(folder)


def demonstration(problem: dict, tagged: bool) -> dict:
    answer = f"<answer>{problem['answer']}</answer>" if tagged else f"It is {problem['answer']}."
    reasoning = f"{problem['sum']} = {problem['answer']}"
    reply = {"role": "assistant", "reasoning_content": reasoning, "content": answer}
    return {"messages": [*problem["prompt"], reply]}


def generate(folder: Path, messages: list[dict]) -> str:
    """With plain transformers, and its own stop tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=200)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/thinking"))
    folder = parser.parse_args().output
    if not (folder / "base").exists():
        save_with_template(folder / "base")
    problems, held_out = make_problems(seed=0, train=200, held_out=50)
    # Only every third demonstration has the tags that `format` wants. SFT teaches thinking, and GRPO the tags.
    shown = [demonstration(problem, tagged=index % 3 == 0) for index, problem in enumerate(problems[:24])]
    sft = surefoot.train(
        model=folder / "base",
        algorithm="sft",
        data=shown,
        batch={"prompts": 3},
        optim={"lr": 1e-4, "schedule": "linear"},
        output=folder / "sft",
    )
    grpo = surefoot.train(
        model=sft,
        data=problems[24:],
        rewards=["math", "format"],
        steps=6,
        batch={"prompts": 6},
        rollout={"max_tokens": 32},
        eval={"data": held_out},
        output=folder / "grpo",
    )
    for line, stage in zip(grpo.evaluations, ("SFT", "GRPO"), strict=True):
        print(f"After {stage}: reward {line['score']:.2f} of 2, and {line['pass@1']:.0%} of held-out problems right")
    print(held_out[0]["prompt"][-1]["content"])
    print(repr(generate(grpo.final, held_out[0]["prompt"])))


if __name__ == "__main__":
    main()
