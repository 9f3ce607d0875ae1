# Pretraining with dense attention.
model: runs/pretrain/new
dataset: runs/pretrain/data/train.jsonl
output-dir: runs/pretrain/dense
tuner: full
optimizer: muon
learning-rate: 0.006
lr-scheduler: wsd
warmup-steps: 20
decay-ratio: 0.4
min-learning-rate: 0.0003
weight-decay: 0.1
batch-size: 8
max-steps: 500
qk-clip: 100
mtp-loss-coef: 0.3
router-bias-rate: 0.001
