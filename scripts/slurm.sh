#!/usr/bin/env bash
# Trains on every GPU of a Slurm job, and carries on after failures and time limits. See docs/scaling.md.
#
#   sbatch --nodes 4 --gpus-per-node 8 scripts/slurm.sh @run.toml --output-dir /shared/run
#
# Submit it from the environment that rl is installed in. Options to sbatch override those below.
#SBATCH --job-name=rl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?Submit this script with sbatch.}"
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))

# torchrun kills its ranks 30 s after it has passed on a signal, which is too soon to save a large model.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}

out_of_time=false
# scancel signals the job's steps, and leaves this shell to requeue the job.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${WORKERS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${hosts%%$'\n'*}:$port" --rdzv-id "$SLURM_JOB_ID" \
    --max-restarts "${MAX_RESTARTS:-3}" \
    --no-python rl "$@" --ckpt.resume-step auto &
step=$!

status=0
wait "$step" || status=$?
if $out_of_time; then
    # The signal ended the first wait, and the run is now saving.
    status=0
    wait "$step" || status=$?
    if ((status)); then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
