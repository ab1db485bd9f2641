# Every setting of this surefoot run. `surefoot train config.yaml` repeats or resumes it.
model: /tmp/surefoot-release/thinker
algorithm: sft
algorithm_class: null
data:
- name: /tmp/surefoot-release/chats.jsonl
  weight: 1.0
  subset: null
  split: null
columns: {}
template: null
rewards: []
tools: []
environment: null
output: /tmp/surefoot-release/runs/reencoded
steps: 4
epochs: 1.0
seed: 0
device: cpu
precision: fp32
workers: null
cluster: null
loggers: []
remote_code: false
patience: 20
limits:
  prompt_tokens: null
  tokens: null
  skipped: 0.1
images:
  resize_to: 1048576
  max_pixels: 100000000
  processor: {}
  urls: false
  train_tower: false
batch:
  prompts: 3
  tokens: null
  updates: 1
  epochs: 1
  shuffle: true
  recompute: false
rollout:
  samples: 8
  max_tokens: 256
  stages: {}
  temperature: 1.0
  engine: auto
  lag: 0
  cache_gb: null
  drop_constant: false
  refill: 0
  mask_truncated: false
vllm:
  python: null
  urls: []
  tensor_parallel: 1
  gpus_per_worker: 0
  memory: null
  options: []
turns:
  most: 8
  timeout: 30.0
  observation_tokens: 512
shaping:
  baseline: 0.0
  clip: null
  unfinished: 0.0
  overlong: 0.0
advantage:
  baseline: mean
  scale: std
  whiten: false
  gamma: 1.0
  lam: 0.95
  function: null
loss:
  surrogate: clip
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  average: tokens
  function: null
  importance: auto
  importance_cap: 2.0
  kl: 0.0
  kl_in: loss
  kl_target: null
  kl_horizon: 10000
  stop_kl: null
  router: 0.0
  preference: dpo
  beta: 0.1
  margin: 0.0
entropy:
  weight: 0.0
  target: null
  delta: 0.0001
  min_weight: 0.0
  max_weight: 0.005
critic:
  lr: null
  warmup: 0
  clip: 0.2
pretrain:
  data: []
  weight: 1.0
optim:
  name: adamw
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  clip: 1.0
  warmup: 0
  schedule: constant
  ema: null
lora:
  rank: 0
  alpha: null
  targets: []
  base_bits: null
parallel:
  shard: none
  sequence: 1
  offload: false
  timeout: 1800.0
  restarts: 3
checkpoint:
  every: 2
  keep: 2
eval:
  data: []
  holdout: 0.0
  every: 0
  rows: null
  samples: 1
  temperature: null
  max_tokens: null
  filter_to: null
grading:
  workers: null
  timeout: 30.0
  memory_gb: 4.0
