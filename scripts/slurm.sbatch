#!/usr/bin/env bash
# From the checkout, after `scripts/venv`:  sbatch scripts/slurm.sbatch RECIPE.toml OUT
# OUT must be on a file system that every node shares. A requeued job continues the run.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@120
set -euo pipefail
srun --kill-on-bad-exit .venv/bin/metaopt train "$1" --out "$2"
