# The samples become four times as long, the mixture moves to the New Testament, and the rate falls.
continue-from: runs/pretrain/dense
output-dir: runs/pretrain/longer
max-length: 512
rope-theta: 40000
token-weights: ["700000:4,1", "1000000:1,1"]
max-tokens: 1000000
restart-schedule: true
lr-scheduler: linear
warmup-steps: 0
min-learning-rate: 0.0003
