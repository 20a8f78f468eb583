#!/usr/bin/env bash
# From the checkout, after `scripts/venv`:  sbatch scripts/slurm.sbatch RECIPE.toml OUT
# OUT must be on a file system that every node shares.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -uo pipefail

# Five minutes before the time limit, SLURM sends TERM to the tasks, and not to this script. They
# save, and exit with 130. `scancel` ends this script too, so a cancelled job is not requeued.
srun .venv/bin/metaopt train "$1" --out "$2"
status=$?
if ((status == 130)); then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
