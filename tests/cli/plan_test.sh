#!/usr/bin/env bash
# plan_test.sh BIN_DIR
source "$(dirname "$0")/checks.sh"
shardwise=$1/shardwise
plan() { expect "$1" "$2" "$3" "$shardwise" plan "${@:4}"; }

# safetensors FILE HEADER DATA_BYTES
safetensors() {
  local bytes=$(printf %s "$2" | wc -c)
  printf "\\x$(printf %02x $((bytes % 256)))\\x$(printf %02x $((bytes / 256)))\\0\\0\\0\\0\\0\\0%s" "$2" >"$1"
  truncate -s "+$3" "$1"
}

# 2^33 parameters in bf16 with AdamW: 2 bytes each of weights, 2 of gradients, 4 of their sums and
# 12 of optimizer state. Over NCCL a rank sends 7/8 of 4 bytes each to sum them, and then 7/8 of 2 for
# the weights, or at stage 0 of 4 for the sums.
count=8589934592
plan "stage 0" 0 '^ddp +16.00 GiB +48.00 GiB +96.00 GiB .* 56.00 GiB$' -n 8 --params $count
plan "stage 1" 0 '^zero1 +16.00 GiB +20.00 GiB +12.00 GiB .* 42.00 GiB$' -n 8 --params $count
plan "stage 2" 0 '^zero2 +16.00 GiB +4.00 GiB +12.00 GiB .* 42.00 GiB$' -n 8 --params $count
plan "stage 2 on the host, where gradients travel in bf16" 0 '^zero2 .* 28.00 GiB$' -n 8 --params $count --device host
# Its buffers are four units of 512 MiB, and 913 MiB for NCCL and for tensors on their way.
plan "stage 3" 0 '^zero3 +2.00 GiB +4.00 GiB +12.00 GiB +2.89 GiB +20.89 GiB' -n 8 --params $count
plan "offload" 0 '^zero3_min_memory +2.00 GiB +0 B +0 B .* 18.00 GiB +56.00 GiB$' -n 8 --params $count
plan "hybrid, fp32 and SGD" 0 '^zero3 +8.00 GiB +8.00 GiB +0 B' \
  -n 4096 --shard-ranks 4 --params $count --dtype fp32 --optimizer sgd
# Two machines of 8 on the host: each sends half of the fp32 sums, and half of the bf16 weights.
plan "between machines" 0 '^zero2 .* 24.00 GiB$' -n 16 --machine-ranks 8 --params $count --device host
# Sharded within each machine, the weights stay there. Half of the sums cross, and half come back.
plan "between machines, hybrid" 0 '^zero3 .* 32.00 GiB$' \
  -n 16 --machine-ranks 8 --shard-ranks 8 --params $count --device host
# Over NCCL a rank sends 15/16 of each, but with two levels only half of that leaves its machine.
plan "between machines over NCCL" 0 '^zero2 .* 45.00 GiB +24.00 GiB$' -n 16 --machine-ranks 8 --params $count
# On 32 machines one ring passes 63/64 over each link.
plan "many machines over NCCL" 0 '^zero2 .* 47.25 GiB +47.25 GiB$' -n 64 --machine-ranks 2 --params $count
# With 8-bit state the sums have 2 bytes, and the correction and the two moments 1 + 2 * 68/64.
plan "8-bit state" 0 '^zero3 +2.00 GiB +2.00 GiB +3.12 GiB' -n 8 --params $count --state-bits 8
# Half of the gradients and half of the weights cross, at 36/64 of a byte. Stage 3 gathers all units
# but the last twice, at 68/64.
compressed=(-n 16 --machine-ranks 8 --params $count --compress int4)
plan "compression" 0 '^zero2 .* 4.50 GiB$' "${compressed[@]}"
plan "compression at stage 3" 0 '^zero3 +1.53 GiB .* 10.62 GiB$' "${compressed[@]}"
plan "compression on one machine" 0 '^zero3 +2.00 GiB .* 0 B$' -n 8 --machine-ranks 8 --params $count --compress int8
plan "one machine" 0 '^zero3 .* 0 B$' -n 8 --machine-ranks 8 --params $count
plan "machines that do not divide the ranks" 1 'machines of 3 ranks' -n 8 --machine-ranks 3 --params 1M
plan "machines that cut groups unevenly" 1 'shard groups of 6 ranks, machines of 4' \
  -n 12 --machine-ranks 4 --shard-ranks 6 --params 1M
plan "a count with a suffix" 0 '^1500000000 parameters' -n 2 --params 1.5B
plan "a bad count" 2 'params: x unit not recognized' -n 2 --params 7x
plan "no model" 2 'required' -n 2
plan "groups that do not divide the ranks" 1 'divide the 8 ranks' -n 8 --shard-ranks 3 --params 1M

first="$work/model é 1.safetensors"
safetensors "$first" '{"wte.weight":{"dtype":"F32","shape":[1024,512],"data_offsets":[0,2097152]},
  "h.0.a.weight":{"dtype":"F32","shape":[512,512],"data_offsets":[2097152,3145728]},
  "h.0.b.weight":{"dtype":"F32","shape":[262144],"data_offsets":[3145728,4194304]}}' 4M
safetensors "$work/second" '{"h.1.mask":{"dtype":"BOOL","shape":[1024,1024],"data_offsets":[0,1048576]}}' 1M
plan "files" 0 '^2097152 parameters in 4 tensors and 3 units' -n 2 "$first" "$work/second"
plan "what cannot be trained" 0 '^zero3 +2.50 MiB +2.00 MiB +4.00 MiB' -n 2 "$first" "$work/second"
plan "a file twice" 1 'two parameters are named' -n 2 "$first" "$first"
plan "a missing file" 1 'absent: cannot open it: No such file' -n 2 "$work/absent"
plan "another kind of file" 1 'not a safetensors file' -n 2 "$0"
finish
