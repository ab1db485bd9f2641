# An algorithm of your own, in the usual loop. The pairs and the model are those of the RLHF example.
algorithm: dpo  # Its kind of data and its defaults are kept.
algorithm_class: examples/orpo.py:Orpo
model: runs/reviews/sft
data: runs/reviews/data/pairs.jsonl
output: runs/reviews/orpo
steps: 50
batch: {prompts: 16}
loss: {beta: 1.0}
lora: {rank: 8}
optim: {lr: 1.0e-3, schedule: linear}
eval: {data: runs/reviews/data/held-out-pairs.jsonl}
