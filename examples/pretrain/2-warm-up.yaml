# Fresh indexers learn to imitate the dense attention. Nothing else trains.
model: runs/pretrain/indexed
dataset: runs/pretrain/data/train.jsonl
output-dir: runs/pretrain/warm-up
tuner: indexer
dense-warmup: true
learning-rate: 0.01
batch-size: 4
max-steps: 150
seed: 1
