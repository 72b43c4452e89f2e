#!/usr/bin/env bash
# Trains on the GPUs of one node, and requeues itself until the run is done:
#   sbatch jobs/one_node.sbatch hvdtrain run --run-dir runs/a train.py --flag

#SBATCH --requeue
#SBATCH --open-mode=append

# ---- Site settings ----
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
##SBATCH --partition=gpu
##SBATCH --account=my-project
project=${HVDTRAIN_PROJECT:-$SLURM_SUBMIT_DIR} # holds .venv and jobs
export SRUN_MPI=${SRUN_MPI:-pmix}              # one of `srun --mpi=list`
# export MAX_RESTARTS=10                       # survive failures
# module load openmpi
# ---- End of site settings ----

set -euo pipefail
export PATH=$project/.venv/bin:$PATH
exec "$project/jobs/srun_and_requeue.sh" "$@"
