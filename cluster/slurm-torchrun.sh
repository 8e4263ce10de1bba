#!/bin/bash
# Runs a training script under torchrun, with one rank for each GPU of each node:
#   sbatch cluster/slurm-torchrun.sh train/examples/torchrun_loop.py CONFIG FOLDER STEPS
#   sbatch cluster/slurm-torchrun.sh -m ingest.trainers.lerobot FLAGS...
# Submit it from the environment that has ingest, which all nodes must see. Change the resources
# below, or give them to sbatch. See docs/how-to/run-on-a-cluster.md.
#SBATCH --job-name=ingest
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --mem=900G
#SBATCH --signal=B:TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?Give a script: sbatch slurm-torchrun.sh SCRIPT [ARGUMENTS ...]}"

# The cache goes on each node's own disk, where the next job finds it. Set LOCAL_DISK to the NVMe.
shared_cache=${XDG_CACHE_HOME:-$HOME/.cache}
export HF_HOME=${HF_HOME:-$shared_cache/huggingface} TORCH_HOME=${TORCH_HOME:-$shared_cache/torch}
export XDG_CACHE_HOME=${LOCAL_DISK:-/tmp}/cache-$UID

# On nodes with EFA, NCCL must use it or fail. It would otherwise fall back to TCP in silence.
if ((SLURM_JOB_NUM_NODES > 1)) && compgen -G '/sys/bus/pci/drivers/efa/*:*' > /dev/null; then
    export NCCL_NET=${NCCL_NET:-Libfabric} FI_PROVIDER=efa
fi

# The ranks of each node start a private Ray, on loopback and with a token of its own.
export RAY_ADDRESS=local RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/ray-$UID
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150 # How long the ranks have after a SIGTERM.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export PID_FILE=$RAY_TMPDIR/torchrun-$SLURM_JOB_ID

run_node() {
    set -eu
    for folder in "$XDG_CACHE_HOME" "$RAY_TMPDIR"; do
        (umask 077 && mkdir -p "$folder")
        [[ -O $folder && ! -L $folder ]] || { echo "$folder is not yours." >&2 && exit 1; }
    done
    # Gloo listens on the host name's address, which on Debian and Ubuntu may be 127.0.1.1.
    if [[ -z ${GLOO_SOCKET_IFNAME:-} && $(hostname -i) == 127.* ]]; then
        interface=$(awk '$2 == "00000000" {print $1; exit}' /proc/net/route)
        [[ -z $interface ]] || export GLOO_SOCKET_IFNAME=$interface
    fi
    trap 'rm -f "$PID_FILE-$SLURMD_NODENAME"' EXIT
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" \
        --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" "$@" &
    echo $! > "$PID_FILE-$SLURMD_NODENAME"
    wait $!
}

# SIGTERM comes before the time limit. It goes on to the ranks alone, so that Ray keeps feeding them
# until they have saved a checkpoint. The job is then queued again.
stop_node() { kill -TERM "$(< "$PID_FILE-$SLURMD_NODENAME")"; }
is_stopping=''
trap 'is_stopping=1; srun --overlap bash -c stop_node || true' TERM

export -f run_node stop_node
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --mpi=none --kill-on-bad-exit=0 --wait=150 \
    bash -c 'run_node "$@"' run_node "$@" &
step=$!
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done # A signal ends a wait.
wait "$step" && status=0 || status=$?
# scancel sends SIGTERM too, but the job is then no longer running.
if [[ $is_stopping && $status != 0 && $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
