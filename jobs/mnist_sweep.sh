#!/usr/bin/env bash
# The published MNIST experiment, ranks by batch size, on this machine. Arguments go to `hvdtrain mnist`.
# Run it again to continue where it stopped.
set -euo pipefail

read -ra rank_counts <<<"${RANKS:-1 2}"
read -ra batch_sizes <<<"${BATCH_SIZES:-128 1024 2048 4096}"
folder=${SWEEP_DIR:-runs/sweep}

runs=()
for ranks in "${rank_counts[@]}"; do
    for batch_size in "${batch_sizes[@]}"; do
        runs+=("$folder/np$ranks-bs$batch_size")
        hvdtrain mnist -np "$ranks" --batch-size "$batch_size" --run-dir "${runs[-1]}" "$@"
    done
done
hvdtrain plot "${runs[@]}" --output "$folder/sweep.png"
