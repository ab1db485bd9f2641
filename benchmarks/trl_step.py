"""The steps of step.py in TRL. step.py runs this in TRL's own environment."""

import json
import sys
import tempfile
import time
from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from workloads import IMAGE_OPTIONS, MODEL, NEW_TOKENS, PROMPTS, SAMPLES, VISION_MODEL, peak_gb, rows_of, text_hash

SEQUENCES_PER_PASS = {"short": 8, "long": 2, "sft": 8, "dpo": 4, "images": 8}


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def reward(completions: list, **_: object) -> list[float]:
    return [text_hash(str(turns[0]["content"])) for turns in completions]


def vision_parts(options: dict) -> tuple:
    """With the tower frozen and images whole, as on our side."""
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODEL, **options)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    return model, AutoProcessor.from_pretrained(VISION_MODEL, padding_side="left", **IMAGE_OPTIONS)


def main(gsm8k: str, workload: str, steps: str, precision: str) -> None:
    sequences = PROMPTS[workload] * SAMPLES.get(workload, 1)
    watch = Stopwatch()
    given = {"train_dataset": Dataset.from_list(rows_of(workload, Path(gsm8k), 1)), "callbacks": [watch]}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": int(steps),
            "per_device_train_batch_size": SEQUENCES_PER_PASS[workload],
            "gradient_accumulation_steps": sequences // SEQUENCES_PER_PASS[workload],
            "gradient_checkpointing": False,
            "model_init_kwargs": {"dtype": "bfloat16" if precision == "bf16" else "float32"},
            "bf16": False,
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if workload == "sft":
            trainer = trl.SFTTrainer(MODEL, args=trl.SFTConfig(**settings), **given)
        elif workload == "dpo":
            trainer = trl.DPOTrainer(MODEL, args=trl.DPOConfig(**settings), **given)
        else:
            config = trl.GRPOConfig(
                num_generations=SAMPLES[workload], max_completion_length=NEW_TOKENS[workload], beta=0, **settings
            )
            model = MODEL
            if workload == "images":
                model, given["processing_class"] = vision_parts(settings["model_init_kwargs"])
            trainer = trl.GRPOTrainer(model, reward_funcs=reward, args=config, **given)
        trainer.train()
    print(json.dumps({"seconds": min(watch.seconds), "peak_gb": peak_gb(), "version": trl.__version__}))


if __name__ == "__main__":
    main(*sys.argv[1:])
