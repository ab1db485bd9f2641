# The tutorial's first run. The model learns to fill in a support ticket from its subject and body.
algorithm: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/tickets/tickets.csv
prompt: "{Subject}: {Body}"
system: Fill in the ticket.
output: runs/tickets/sft
epochs: 20
lora: {rank: 16}
optim: {lr: 1.0e-3}
eval: {holdout: 40, every: 10, metric: loss, patience: 3}
