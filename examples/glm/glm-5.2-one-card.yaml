# LoRA SFT of GLM-5.2 on one H100, in a host with 1 TB of memory.
# It has been planned, and never run: see docs/walkthrough.md. Pass your data with --dataset.
model: zai-org/GLM-5.2-FP8
output-dir: runs/glm-5.2

tuner: lora
lora-rank: 16
learning-rate: 1.0e-4
warmup-ratio: 0.03
epochs: 1
max-length: 8k
batch-size: 8

eval-share: 0.01
eval-steps: 50
keep-best: true

# The frozen weights and the layers' inputs stay in the host's memory.
recompute: layer
offload: [base, activations]
