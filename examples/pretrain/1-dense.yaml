# Pretraining on short samples with dense attention, while the batch grows.
model: runs/pretrain/new
dataset: [runs/pretrain/old-testament.txt, runs/pretrain/new-testament.txt]
output-dir: runs/pretrain/dense
token-weights: 4,1
max-length: 128
batch-tokens: 2048
batch-ramp: 512:100000
max-tokens: 700000
tuner: full
optimizer: muon
learning-rate: 0.006
lr-scheduler: constant
warmup-steps: 20
weight-decay: 0.1
qk-clip: 100
mtp-loss-coef: 0.3
mtp-steps: 2
router-bias-rate: 0.001
balance-loss-coef: 0.0001
eval-share: 0.02
eval-steps: 50
save-last: true
