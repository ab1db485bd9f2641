# The tutorial's second run. The SFT model has kept its prompt and its system message.
algorithm: grpo
model: runs/tickets/sft-best
data: examples/tickets/harder.csv
rewards: examples/tickets/rewards.py:fields
output: runs/tickets/grpo
steps: 10
lora: {rank: 16}
rollout: {samples: 6, max_tokens: 32}
eval: {holdout: 40, every: 5}
checkpoint: {every: 5}
