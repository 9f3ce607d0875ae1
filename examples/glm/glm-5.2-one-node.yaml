# LoRA SFT of GLM-5.2 on eight H100s, in a host with 1 TB of memory.
# It has been planned, and never run: see docs/walkthrough.md. Pass your data with --dataset.
model: zai-org/GLM-5.2-FP8
output-dir: runs/glm-5.2

tuner: lora
lora-rank: 16
learning-rate: 1.0e-4
warmup-ratio: 0.03
epochs: 1
max-length: 16k
batch-size: 8

eval-share: 0.01
eval-steps: 50
keep-best: true

# The frozen weights do not fit eight cards, and so stay in the host's memory.
nproc: 8
expert-parallel: 8
recompute: layer
offload: [base]
