# The model learns to do with the selected tokens, and the indexers go on learning from it.
continue-from: runs/pretrain/warm-up
output-dir: runs/pretrain/sparse
tuner: full
dense-warmup: false
optimizer: muon
weight-decay: 0.1
batch-tokens: 2048
max-tokens: 1300000
restart-schedule: true
learning-rate: 0.0006
min-learning-rate: 0
qk-clip: 100
indexer-loss-coef: 0.1
mtp-loss-coef: 0.1
mtp-steps: 2
router-bias-rate: 0.001
