#!/usr/bin/env bash
# ResNet-50 on 16 GPUs, at 128 images each. Arguments go to resnet50.py:
#   sbatch examples/resnet50.sbatch --train "imagenet/train-*" --validation "imagenet/validation-*"

#SBATCH --requeue
#SBATCH --open-mode=append

# ---- Site settings ----
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@300
##SBATCH --partition=gpu
##SBATCH --account=my-project
project=${HVDTRAIN_PROJECT:-$SLURM_SUBMIT_DIR} # holds .venv, jobs and examples
export SRUN_MPI=${SRUN_MPI:-pmix}              # one of `srun --mpi=list`
# module load openmpi
# ---- End of site settings ----

set -euo pipefail
export PATH=$project/.venv/bin:$PATH
# The batch is fixed, so that the run is the same one on any number of nodes.
exec "$project/jobs/srun_and_requeue.sh" python "$project/examples/resnet50.py" --batch-size 2048 "$@"
