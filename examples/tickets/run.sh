#!/usr/bin/env bash
# From a spreadsheet to a model that fills in support tickets: bash examples/tickets/run.sh [FOLDER]
# Both files are generated from templates. In tickets.csv, about a tenth of the `wants` are wrong on purpose.
set -euo pipefail
here=$(dirname "$0")
runs=${1:-runs/tickets}

# SFT learns the format, then overfits, and ends by itself.
surefoot train "$here/sft.yaml" data="$here/tickets.csv" output="$runs/sft"
surefoot export "$runs/sft" --best --to "$runs/sft-best"

# GRPO goes on from the best checkpoint, with harder messages.
surefoot train "$here/grpo.yaml" data="$here/harder.csv" output="$runs/grpo" \
  model="$runs/sft-best" rewards="$here/rewards.py:fields"

# The second half again, in smaller steps.
surefoot train resume_from="$runs/grpo/checkpoints/step-000005" optim.target_kl=0.002 output="$runs/gentler"

surefoot compare "$runs/sft" "$runs/grpo" "$runs/gentler"
surefoot report "$runs/sft" "$runs/grpo" "$runs/gentler" --to "$runs/report.html"
surefoot export "$runs/grpo" --best --merge --to "$runs/model"

python - "$runs/model" <<'END'
import sys
from transformers import pipeline

ticket = "Order 512: The toaster smells burnt. The lamp is fine. Can you swap it?"
messages = [{"role": "user", "content": ticket}]
print(pipeline("text-generation", sys.argv[1])(messages, do_sample=False)[0]["generated_text"][-1]["content"])
END
