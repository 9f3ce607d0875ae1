# LoRA SFT of GLM-5.3-Flash on eight H100s.
# It has been planned, and never run: see docs/walkthrough.md. Pass your data with --dataset.
model: zai-org/GLM-5.3-Flash
output-dir: runs/glm-5.3-flash

tuner: lora
lora-rank: 16
learning-rate: 1.0e-4
warmup-ratio: 0.03
epochs: 1
max-length: 32k
batch-size: 16

eval-share: 0.01
eval-steps: 50
keep-best: true

# The frozen weights fit the cards once the experts are spread over all eight.
nproc: 8
tensor-parallel: 2
context-parallel: 4
expert-parallel: 8
