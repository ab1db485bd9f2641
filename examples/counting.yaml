# GRPO on pictures. counting.py draws them, and then runs this.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: runs/counting/train.jsonl
rewards: examples/counting.py:counted
output: runs/counting
steps: 80
images:
  processor: {do_image_splitting: false, size: {longest_edge: 512}}  # One tile for each picture.
rollout: {max_tokens: 4}
eval:
  data: [runs/counting/held-out.jsonl, runs/counting/shuffled.jsonl]
