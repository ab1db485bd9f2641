# GRPO with LoRA on an 8B model, for one GPU of 80 GB. The tests run it with a tiny model; it has never run on a GPU.
# `train.jsonl` may be GSM8K's.
model: Qwen/Qwen3-8B
data: train.jsonl
rewards: math
output: runs/one-gpu
workers: 1
steps: 200
chat_template_kwargs: {enable_thinking: false}
limits: {prompt_tokens: 1024}
batch: {prompts: 32}
rollout: {samples: 8, max_tokens: 1024}
lora: {rank: 16}
eval: {holdout: 0.05, every: 20}
