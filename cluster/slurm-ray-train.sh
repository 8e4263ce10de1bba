#!/bin/bash
# Runs `ingest train` under Ray Train, on a Ray cluster that lasts as long as the SLURM job:
#   sbatch cluster/slurm-ray-train.sh train/configs/multi-node.yaml [key=value ...]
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
: "${1:?Give a config: sbatch slurm-ray-train.sh CONFIG [key=value ...]}"

# The cache goes on each node's own disk, where the next job finds it. Set LOCAL_DISK to the NVMe.
shared_cache=${XDG_CACHE_HOME:-$HOME/.cache}
export HF_HOME=${HF_HOME:-$shared_cache/huggingface} TORCH_HOME=${TORCH_HOME:-$shared_cache/torch}
export XDG_CACHE_HOME=${LOCAL_DISK:-/tmp}/cache-$UID

# On nodes with EFA, NCCL must use it or fail. It would otherwise fall back to TCP in silence.
if ((SLURM_JOB_NUM_NODES > 1)) && compgen -G '/sys/bus/pci/drivers/efa/*:*' > /dev/null; then
    export NCCL_NET=${NCCL_NET:-Libfabric} FI_PROVIDER=efa
fi

# Each start has a new token, which is only in the environment of the job's processes.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/ray-$UID
export RAY_ADDRESS=$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))
# With Ray's defaults, a node that is unreachable for 30 s is lost for good, and the run restarts.
export RAY_health_check_failure_threshold=7 RAY_grpc_keepalive_timeout_ms=90000
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # When the job ends, Ray has nothing to finish.

run_ray_node() {
    set -eu
    for folder in "$XDG_CACHE_HOME" "$RAY_TMPDIR"; do
        (umask 077 && mkdir -p "$folder")
        [[ -O $folder && ! -L $folder ]] || { echo "$folder is not yours." >&2 && exit 1; }
    done
    # Ray would count the whole machine's cores and memory. The free ports let jobs share a node.
    options=(--block --num-cpus="$SLURM_CPUS_ON_NODE" --dashboard-agent-listen-port=0)
    options+=(--min-worker-port=0 --max-worker-port=0)
    memory=$((${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))} << 20))
    if ((memory)); then
        shared=$(df -B1 --output=avail /dev/shm | tail -1)
        store=$(((memory < 3 * shared ? memory : 3 * shared) * 3 / 10))
        options+=(--object-store-memory="$store" --memory=$((memory - store)))
    fi
    head=${RAY_ADDRESS%:*} port=${RAY_ADDRESS##*:}
    if [[ $SLURMD_NODENAME == "$head" ]]; then
        options+=(--head --port="$port" --ray-client-server-port=$((port - 10000)))
        options+=(--include-dashboard=false)
    else
        until (: < "/dev/tcp/$head/$port") 2> /dev/null; do sleep 1; done
        options+=(--address="$RAY_ADDRESS")
    fi
    # Ray's workers are not SLURM's tasks, and must not take their ranks from these.
    unset SLURM_PROCID SLURM_{,STEP_}TASKS_PER_NODE SLURM_NTASKS_PER_NODE RAY_ADDRESS
    exec ray start "${options[@]}" > /dev/null
}

# SIGTERM comes before the time limit. The run saves a checkpoint, and the job is queued again.
is_stopping='' driver=''
trap 'is_stopping=1; [[ -z $driver ]] || kill -TERM "$driver"' TERM

export -f run_ray_node
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --mpi=none --kill-on-bad-exit bash -c run_ray_node &
nodes=$!
until timeout 60 python - 2> /dev/null <<'END'; do
import os, time, ingest, ray
ingest.connect()
while len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(0.5)
END
    if ! kill -0 "$nodes" 2> /dev/null || ((SECONDS > 600)); then
        echo "Ray did not start. See $RAY_TMPDIR/ray/session_latest/logs on each node." >&2
        exit 1
    fi
    sleep 1
done

status=143
if [[ -z $is_stopping ]]; then
    ingest train "$@" &
    driver=$!
    while kill -0 "$driver" 2> /dev/null; do wait "$driver" || true; done # A signal ends a wait.
    wait "$driver" && status=0 || status=$?
fi
# scancel sends SIGTERM too, but the job is then no longer running.
if [[ $is_stopping && $status != 0 && $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
