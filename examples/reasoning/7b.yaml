# The Skywork-OR1 recipe for a 7B model. The tests validate this file; it has never been run at this size.
# Give your own data paths. The steps at which the length limit grows are a starting point: move on when reward levels off.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
data: [data/train_math.parquet, data/train_code.parquet]
rewards: [math, code]
output: runs/reasoning-7b
steps: 2000
limits: {prompt_tokens: 2048}
batch:
  prompts: 256
  tokens: 11240  # Per GPU. The four that share a sequence must hold 2,048 + 32,768 tokens between them.
  recompute: true
rollout:
  engine: vllm
  samples: 16
  temperature: 1.0
  max_tokens: 8192
  stages: {700: 16384, 1500: 32768}
  drop_constant: true
optim: {lr: 1.0e-6, weight_decay: 0.01, clip: 1.0}
entropy: {target: 0.2, delta: 1.0e-4, max_weight: 0.005}
parallel: {shard: full, sequence: 4, offload: true, timeout: 14400}
checkpoint: {every: 10}
eval: {data: data/aime24.parquet, every: 20, samples: 32, temperature: 0.6}
