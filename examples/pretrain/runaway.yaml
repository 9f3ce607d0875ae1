# A KDA hybrid at a rate so high that its attention logits run away, unless --qk-clip holds them.
model: runs/pretrain/hybrid
dataset: runs/pretrain/old-testament.txt
max-length: 256
nproc: 2
zero: 1
tuner: full
optimizer: muon
learning-rate: 0.06
lr-scheduler: constant
warmup-steps: 10
batch-size: 4
max-steps: 150
log-max-logit: true
