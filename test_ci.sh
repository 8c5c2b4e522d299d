#!/usr/bin/env bash
# Trains every cell of the family x strategy matrix on tiny models, and prints a table.
#
#   ./test_ci.sh [--list] [PATTERN]     PATTERN is a regular expression that picks cells, such as 'ppo/opt/ddp'
#
# SFT_DATASET, PROMPT_PATH and PRETRAIN_DATASET name data to use instead of the embedded rows.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)

# The four least-used GPUs among those that CUDA_VISIBLE_DEVICES allows, by index or by the start of a UUID.
least_used_gpus() {
    nvidia-smi --query-gpu=memory.used,index,uuid --format=csv,noheader,nounits 2>/dev/null |
        awk -F', *' -v allowed="${CUDA_VISIBLE_DEVICES-all}" '
            BEGIN { count = split(allowed, names, / *, */) }
            $2 ~ /^[0-9]+$/ {
                for (i = 1; i <= count; i++)
                    if (names[i] == "all" || names[i] == $2 || (names[i] ~ /^GPU-/ && index($3, names[i]) == 1)) {
                        print $1, $2
                        break
                    }
            }' |
        sort -k1,1n -k2,2n | head -n 4 | cut -d' ' -f2 | paste -sd, -
}

CUDA_VISIBLE_DEVICES=$(least_used_gpus || true)
export CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER=PCI_BUS_ID  # the order in which nvidia-smi counts
echo "GPUs: ${CUDA_VISIBLE_DEVICES:-none}"

if [ -z "${PYTHON:-}" ]; then
    make --silent -C "$root" install
    PYTHON=$root/.venv/bin/python
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
WANDB_MODE=offline WANDB_ERROR_REPORTING=false WANDB_DIR=$scratch "$PYTHON" "$root/scripts/matrix.py" "$scratch" "$@"
