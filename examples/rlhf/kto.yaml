# In place of stages 2 and 3: KTO needs no pairs, only replies that are marked as wanted or not.
algorithm: kto
model: runs/reviews/sft
data: runs/reviews/data/labelled.jsonl
output: runs/reviews/kto
steps: 50
batch: {prompts: 32}
lora: {rank: 8}
optim: {lr: 1.0e-3, schedule: linear}
eval: {data: runs/reviews/data/held-out-labelled.jsonl}
