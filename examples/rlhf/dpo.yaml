# In place of stages 2 and 3: DPO learns from the pairs directly.
algorithm: dpo
model: runs/reviews/sft
data: runs/reviews/data/pairs.jsonl
output: runs/reviews/dpo
steps: 50
batch: {prompts: 16}
lora: {rank: 8}
optim: {lr: 1.0e-3, schedule: linear}
eval: {data: runs/reviews/data/held-out-pairs.jsonl}
