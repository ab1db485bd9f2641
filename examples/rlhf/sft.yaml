# Stage 1 of RLHF: learn to continue reviews. `python examples/movie_reviews.py FILE --stages` writes the data.
algorithm: sft
model: distilbert/distilgpt2
data: runs/reviews/data/demonstrations.jsonl
template: "{prompt} {response}"  # distilgpt2 has no chat template. Leave this out for a model that has one.
output: runs/reviews/sft
steps: 40
batch: {prompts: 32}
lora: {rank: 8}
optim: {lr: 2.0e-3, schedule: linear}
