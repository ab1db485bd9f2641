# Stage 3: PPO against the reward model. It samples its own replies, so only the rows' prompts are used.
algorithm: ppo
model: runs/reviews/sft
data: runs/reviews/data/demonstrations.jsonl
rewards: runs/reviews/reward
output: runs/reviews/ppo
steps: 30
batch: {prompts: 48, updates: 2}
rollout: {max_tokens: 24}
loss: {kl: 0.05}
shaping: {clip: 5}
lora: {rank: 8}
