# Stage 2: a reward model that prefers what people preferred.
algorithm: reward
model: runs/reviews/sft
data: runs/reviews/data/pairs.jsonl
output: runs/reviews/reward
batch: {prompts: 16}
lora: {rank: 8}
optim: {lr: 1.0e-3, schedule: linear}
eval: {data: runs/reviews/data/held-out-pairs.jsonl}
