#!/usr/bin/env bash
# The published SGCls recipe on two machines of two GPUs each. From the checkout:
#   sbatch examples/slurm.sh
# If the job is pre-empted or runs out of time, it saves; run the same command to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@120
set -euo pipefail

# Without this, torchrun cannot take back a machine whose agent was restarted.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# Seconds to save in, before torchrun kills. torch 2.11 lacks this setting and always allows 30.
# A save that is cut short leaves the last whole checkpoint to resume from.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# In Slurm 22.05 to 23.02, srun does not inherit the job's --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" .venv/bin/torchrun \
    --nnodes "$SLURM_NNODES" --nproc_per_node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    tools/relation_train_net.py --config-file configs/e2e_relation_X_101_32_8_FPN_1x.yaml \
    MODEL.ROI_RELATION_HEAD.USE_GT_OBJECT_LABEL False \
    SOLVER.IMS_PER_BATCH 12 SOLVER.MAX_ITER 50000 DTYPE float16 \
    MODEL.PRETRAINED_DETECTOR_CKPT output/detector OUTPUT_DIR output/sgcls
