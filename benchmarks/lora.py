"""Times a step with LoRA of rank 16 against one that trains all weights. They take turns, and the best of each counts.

python benchmarks/lora.py GSM8K_FOLDER [short long]
"""

import sys
from pathlib import Path

from step import trainer_for

STEPS = 3


def compare(workload: str, gsm8k: Path) -> None:
    with (
        trainer_for(workload, gsm8k, STEPS, []) as (full, _),
        trainer_for(workload, gsm8k, STEPS, ["lora.rank=16"]) as (lora, _),
    ):
        steps = [[trainer.step(step + 1)[0] for trainer in (full, lora)] for step in range(STEPS)]
    for part, name in (("seconds_rollout", "sampling"), ("seconds_update", "update")):
        # The two draw replies of other lengths.
        without, with_lora = (
            min(step[part] / step["completion_tokens"] for step in own) for own in zip(*steps, strict=True)
        )
        times = f"{1e3 * without:.2f} ms a token, and {1e3 * with_lora:.2f} with LoRA"
        print(f"{workload}, {name}: {times}: {with_lora / without:.2f}", flush=True)


if __name__ == "__main__":
    for workload in sys.argv[2:] or ("short", "long"):
        compare(workload, Path(sys.argv[1]))
