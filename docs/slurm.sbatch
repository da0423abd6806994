#!/bin/bash
# sbatch docs/slurm.sbatch --recipe swav-imagenet --data /shared/photos.pack --out /shared/runs/swav
#SBATCH --job-name=viewmill
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append

host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Some versions of srun do not inherit --cpus-per-task. The shell under srun fills in each machine's own rank.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --multi_gpu --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$host" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    -m viewmill.train "$@" &
step=$!

# Five minutes before the limit: let the ranks save, then queue the same command again.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$step"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$step"
