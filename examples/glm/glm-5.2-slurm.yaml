# LoRA SFT of GLM-5.2 on four nodes of eight H100s, through train.sbatch.
# It has been planned, and never run: see docs/walkthrough.md. Pass your data with --dataset.
model: zai-org/GLM-5.2-FP8
output-dir: runs/glm-5.2

tuner: lora
lora-rank: 16
learning-rate: 1.0e-4
warmup-ratio: 0.03
epochs: 1
max-length: 32k
batch-size: 32

eval-share: 0.01
eval-steps: 50
keep-best: true

# srun starts the 32 ranks. Experts are exchanged only within a node, whose 1 TB of memory holds the frozen weights.
expert-parallel: 8
recompute: layer
offload: [base]
