#!/usr/bin/env bash
# Trains in the image that jobs/hvdtrain.def describes, a container for each rank, and requeues itself until done:
#   sbatch jobs/apptainer.sbatch hvdtrain run --run-dir runs/a train.py --flag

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
project=${HVDTRAIN_PROJECT:-$SLURM_SUBMIT_DIR} # holds jobs
export SRUN_MPI=${SRUN_MPI:-pmix}              # one of `srun --mpi=list`
image=${HVDTRAIN_IMAGE:-$project/hvdtrain.sif}
# export APPTAINER_BIND=/scratch
# module load apptainer
# ---- End of site settings ----

set -euo pipefail
: "${1:?no training command was given; write: sbatch SCRIPT python train.py}"
# Slurm offers ways to authenticate and to share job data that the PMIx of the image may lack.
export PMIX_MCA_psec=${PMIX_MCA_psec:-native} PMIX_MCA_gds=${PMIX_MCA_gds:-hash}
if [[ $1 == *.py || (${1##*/} == python* && ${2:-} != -c) ]]; then
    # The image's own hvdtrain joins the job for a script that does not.
    set -- hvdtrain run -- "$@"
fi
exec "$project/jobs/srun_and_requeue.sh" apptainer exec ${SLURM_JOB_GPUS:+--nv} "$image" "$@"
