# The recipe that examples/grpo/run.sh runs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: runs/grpo/problems.jsonl
output-dir: runs/grpo/run

objective: grpo
reward: numeric_answer
max-new-tokens: 16
temperature: 0.8

# A run of minutes needs ten times the default rate.
learning-rate: 2.0e-4
max-steps: 80

eval-share: 0.1
eval-steps: 10
