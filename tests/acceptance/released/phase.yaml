continue-from: first-phase
output-dir: phase
dataset: [data.jsonl, data.jsonl]
optimizer: adamw
token-weights: ["0:3,1", "200:1,1"]
batch-tokens: 60
batch-ramp: 30:100
rope-scaling: {rope_type: linear, factor: 2}
restart-schedule: true
max-steps: 4
save-steps: 2
