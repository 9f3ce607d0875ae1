# Fresh indexers learn to imitate the dense attention, that of the MTP block too. Nothing else trains.
continue-from: runs/pretrain/longer
model: runs/pretrain/indexed
output-dir: runs/pretrain/warm-up
reset: [qk-clip, mtp-loss-coef, router-bias-rate, balance-loss-coef, optimizer, weight-decay]
tuner: indexer
dense-warmup: true
mtp-steps: 1
batch-tokens: 1024
max-tokens: 1150000
restart-schedule: true
learning-rate: 0.01
