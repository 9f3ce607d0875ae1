# The recipe that scripts/quickstart runs. Its keys are the flags of `gloam train`, and flags win.
model: runs/quickstart/model
dataset: examples/conversations.jsonl
output-dir: runs/quickstart/adapter

tuner: lora
lora-rank: 16
batch-size: 8

# The model is tiny and starts from random weights. A pretrained one wants a few epochs at the default rate.
epochs: 60
learning-rate: 1.0e-2
warmup-steps: 10
