# GRPO inside an agent. train.py writes the data and the SFT model, and then runs this with on_langgraph.py.
model: runs/parcels/sft
agent: examples/agents/on_openai.py:solve
data: runs/parcels/data/train.jsonl
rewards: exact
output: runs/parcels/grpo
batch: {prompts: 2}
eval: {data: runs/parcels/data/held-out.jsonl}
