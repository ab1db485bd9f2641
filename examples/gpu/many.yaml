# GRPO on all weights of an 8B model, for eight GPUs of 80 GB. The tests run it with a tiny model; it has never run on a GPU.
# It takes every GPU that it can see. `train.jsonl` may be GSM8K's.
model: Qwen/Qwen3-8B
data: train.jsonl
rewards: math
output: runs/many-gpus
steps: 200
limits: {prompt_tokens: 1024}
batch: {prompts: 128, recompute: true}
rollout: {samples: 8, max_tokens: 8192}
parallel: {shard: full, timeout: 7200}
checkpoint: {every: 10}
eval: {holdout: 0.05, every: 20}
