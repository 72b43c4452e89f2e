#!/usr/bin/env bash
# The published MNIST experiment, ranks by batch size, as an array. Arguments go to `hvdtrain mnist`:
#   sbatch jobs/mnist_sweep.sbatch --data path/to/mnist
#   hvdtrain plot runs/sweep/*

#SBATCH --requeue
#SBATCH --open-mode=append

# ---- Site settings ----
#SBATCH --array=0-7
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@300
##SBATCH --partition=gpu
##SBATCH --account=my-project
project=${HVDTRAIN_PROJECT:-$SLURM_SUBMIT_DIR} # holds .venv and jobs
export SRUN_MPI=${SRUN_MPI:-pmix}              # one of `srun --mpi=list`
read -ra rank_counts <<<"${RANKS:-1 2}"
read -ra batch_sizes <<<"${BATCH_SIZES:-128 1024 2048 4096}"
# module load openmpi
# ---- End of site settings ----

set -euo pipefail
export PATH=$project/.venv/bin:$PATH
task=${SLURM_ARRAY_TASK_ID:-0} count=$((${#rank_counts[@]} * ${#batch_sizes[@]}))
if ((task >= count)); then
    echo "the sweep has $count runs, and this is task $task; submit it with --array=0-$((count - 1))" >&2
    exit 2
fi
ranks=${rank_counts[task / ${#batch_sizes[@]}]} batch_size=${batch_sizes[task % ${#batch_sizes[@]}]}
# Every task of an array has the same allocation, of which this run may use a part.
export SLURM_NTASKS=$ranks SLURM_NPROCS=$ranks SLURM_NTASKS_PER_NODE=$ranks
exec "$project/jobs/srun_and_requeue.sh" hvdtrain mnist --batch-size "$batch_size" \
    --run-dir "${SWEEP_DIR:-runs/sweep}/np$ranks-bs$batch_size" "$@"
