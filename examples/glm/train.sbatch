#!/usr/bin/env bash
# Usage: sbatch examples/glm/train.sbatch RECIPE.yaml --dataset FILE [OPTIONS]
#
# Trains on four nodes of eight GPUs, and requeues itself until the run has finished. It has never run on a cluster.
# Add your site's partition and account. The output folder must be on a file system that all nodes share.
#SBATCH --job-name=gloam
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

srun gloam train "$@" --resume --time-limit 23:30:00
status=$?

# With this status the run has saved and stopped, and the same command goes on.
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
