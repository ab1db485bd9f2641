"""One run of the race in TRL. race.py runs this in an environment that has TRL and surefoot.

python benchmarks/racing/race_trl.py TASK RATE PROMPTS SEED FOLDER
"""

import inspect
import json
import pkgutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
import trl
from datasets import Dataset
from race_run import GROWTH, NEAR, settings_of
from race_tasks import TASKS
from transformers import AutoTokenizer, TrainerCallback

from surefoot.config import load_config
from surefoot.device import has_fast_bf16

SEQUENCES_PER_PASS = 16


def batched(reward: Callable, tokenizer: AutoTokenizer) -> Callable:
    """Returns one of the race's rewards in TRL's form."""
    wanted = inspect.signature(reward).parameters

    def rewards(completion_ids: list[list[int]], answer: list[str], **_: object) -> list[float]:
        scores = []
        for tokens, gold in zip(completion_ids, answer, strict=True):
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            offered = {"completion": text, "answer": gold, "finished": tokenizer.eos_token_id in tokens}
            scores.append(reward(**{name: offered[name] for name in wanted}))
        return scores

    return rewards


class Timekeeper(TrainerCallback):
    """Evaluates as race_run.py does, off the clock, and stops at the target."""

    def __init__(self, target: float, evaluate: Callable[[], float]) -> None:
        self.target = target
        self.evaluate = evaluate
        self.seconds = 0.0
        self.curve: list[list[float]] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds += time.perf_counter() - self.began

    def on_log(self, _: object, state: object, control: object, logs: dict, **__: object) -> None:
        step = state.global_step
        is_due = logs.get("reward", 0) >= (1 - NEAR) * self.target
        if self.curve:
            is_due = step >= GROWTH * self.curve[-1][0]
        if "reward" in logs and (is_due or step == state.max_steps):
            self.curve.append([step, 0, self.seconds, self.evaluate()])
            print(f"Step {step}, {self.seconds:.0f} s: score {self.curve[-1][-1]:.2f}", file=sys.stderr)
            control.should_training_stop |= self.curve[-1][-1] >= self.target


def main(name: str, rate: str, prompts: str, seed: str, folder: str) -> None:
    task = TASKS[name]
    train, held_out = task.rows()
    config = load_config(settings_of(task, [f"batch.prompts={prompts}"], int(seed), Path(folder)))
    tokenizer = AutoTokenizer.from_pretrained(config.model, padding_side="left")
    rewards = batched(pkgutil.resolve_name(task.settings["rewards"]), tokenizer)
    is_bf16 = has_fast_bf16(torch.device("cpu"))
    sampling = {"temperature": config.rollout.temperature, "top_k": 0}

    def evaluate() -> float:
        rows = held_out * config.eval.samples
        chats = [row["prompt"] for row in rows]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        trainer.model.eval()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
            length = config.rollout.max_tokens
            tokens = trainer.model.generate(**inputs, **sampling, do_sample=True, max_new_tokens=length, use_cache=True)
        trainer.model.train()
        return fmean(rewards(tokens[:, inputs["input_ids"].shape[1] :].tolist(), [row["answer"] for row in rows]))

    with tempfile.TemporaryDirectory() as output:
        settings = trl.GRPOConfig(
            output_dir=output,
            seed=int(seed),
            max_steps=config.steps,
            learning_rate=float(rate),
            lr_scheduler_type="constant",
            per_device_train_batch_size=SEQUENCES_PER_PASS,
            gradient_accumulation_steps=config.batch.prompts * config.rollout.samples // SEQUENCES_PER_PASS,
            num_generations=config.rollout.samples,
            max_completion_length=config.rollout.max_tokens,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},  # With autocast, which matches our bf16 on fp32 weights.
            bf16=is_bf16,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **sampling,
        )
        clock = Timekeeper(task.target, evaluate)
        rows = Dataset.from_list(train)
        trainer = trl.GRPOTrainer(config.model, rewards, settings, rows, processing_class=tokenizer, callbacks=[clock])
        trainer.train()
    print(json.dumps({"curve": clock.curve, "has_ended": False}))


if __name__ == "__main__":
    main(*sys.argv[1:])
