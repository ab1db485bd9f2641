#!/usr/bin/env bash
# From a spreadsheet to a model that fills in support tickets: bash examples/tickets/run.sh [FOLDER]
# tickets.csv is generated from templates, and about a tenth of its `wants` are wrong on purpose.
set -euo pipefail
here=$(dirname "$0")
runs=${1:-runs/tickets}
shared=(data="$here/tickets.csv" eval.holdout=40 lora.rank=16)

# SFT learns the format, then overfits, and ends by itself.
surefoot train "${shared[@]}" algorithm=sft model=HuggingFaceTB/SmolLM2-135M-Instruct output="$runs/sft" \
  prompt='{Subject}: {Body}' system='Fill in the ticket.' \
  epochs=20 optim.lr=1e-3 eval.every=10 eval.metric=loss eval.patience=3
surefoot export "$runs/sft" --best --to "$runs/sft-best"

# GRPO goes on from the best checkpoint, which has kept the prompt and the system message.
surefoot train "${shared[@]}" model="$runs/sft-best" rewards="$here/rewards.py:fields" output="$runs/grpo" \
  steps=10 optim.lr=3e-5 rollout.samples=6 rollout.max_tokens=32 eval.every=5 checkpoint.every=5

# The second half again, at another rate.
surefoot train resume_from="$runs/grpo/checkpoints/step-000005" optim.lr=2e-4 output="$runs/faster"

surefoot compare "$runs/sft" "$runs/grpo" "$runs/faster"
surefoot report "$runs/sft" "$runs/grpo" "$runs/faster" --to "$runs/report.html"
surefoot export "$runs/faster" --best --merge --to "$runs/model"

python - "$runs/model" <<'END'
import sys
from transformers import pipeline

ticket = "Order 512: The toaster smells burnt. The lamp is fine. Can you swap it?"
messages = [{"role": "system", "content": "Fill in the ticket."}, {"role": "user", "content": ticket}]
print(pipeline("text-generation", sys.argv[1])(messages, do_sample=False)[0]["generated_text"][-1]["content"])
END
