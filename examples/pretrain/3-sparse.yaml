# The model learns to do with the selected tokens, and the indexers go on learning from it.
model: runs/pretrain/warm-up/final
dataset: runs/pretrain/data/train.jsonl
output-dir: runs/pretrain/sparse
tuner: full
optimizer: muon
learning-rate: 0.0006
weight-decay: 0.1
batch-size: 8
max-steps: 60
seed: 2
qk-clip: 100
indexer-loss-coef: 0.1
mtp-loss-coef: 0.1
router-bias-rate: 0.001
