# The recipe of 7b.yaml at a size for a laptop. Write its data first: python examples/reasoning/make_data.py
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: runs/reasoning-data/train.parquet
rewards: [math, code]
output: runs/reasoning-small
steps: 14
batch: {prompts: 8}
rollout:
  samples: 8
  max_tokens: 24
  stages: {8: 36}
  drop_constant: true
optim: {weight_decay: 0.01}
# In so few steps the controller needs a higher target, and larger moves, than in the full recipe.
entropy: {target: 0.5, delta: 0.02, max_weight: 0.1}
eval: {data: runs/reasoning-data/test.parquet, every: 7}
