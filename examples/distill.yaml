# The demo's result teaches a new model. Make the teacher and the problems first: surefoot demo
algorithm: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: runs/demo-0
data: runs/demo-0/problems/train.jsonl
rewards: surefoot.cli.problems:right_and_finished@0  # With a weight of 0 it only measures.
output: runs/student
steps: 8
rollout: {samples: 2, max_tokens: 32, temperature: 0.8}
optim: {lr: 3.0e-5, schedule: linear}
eval: {data: runs/demo-0/problems/held-out.jsonl, every: 2}
