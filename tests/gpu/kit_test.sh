#!/usr/bin/env bash
# kit_test.sh BIN_DIR SIMULATOR
# Packs the GPU kit, moves it to a clean folder and runs it on the simulator.
source "$(dirname "$0")/../cli/checks.sh"
[ -x "$2" ] || { echo "CUDA is skipped: the simulator needs CUDA 13." && exit 77; }
expect "packs" 0 'has [0-9]+ MiB' "$(dirname "$0")/../../tools/gpu-kit/pack" "$1" "$work/packed"
kit="$work/a kit"
mv "$work/packed" "$kit"
export OUT=$work/logs PYTHON=$1/../venv/bin/python

output=$(LD_LIBRARY_PATH=$kit/bin:$kit/lib ldd "$kit"/bin/* | grep ' => ' |
  grep -vE "=> $kit/|libnccl|lib(c|m|dl|pthread|rt)\.so") && fail "has its own libraries"
expect "runs on many GPUs" 0 '^4 x gpusim.*SIMULATOR' env GPUSIM_DEVICES=4 "$2" "$kit/run" --quick
for row in 'engine over p2p +passed 1 of 1' 'engine over NCCL +passed' 'adamw/bf16 .*device copy' CUB \
  'PyTorch, folded' 'reduce \+ update .*over NCCL' 'all_gather .*sw_comm_alloc'; do
  grep -qE "$row" <<<"$output" || fail "prints $row"
done

export PYTHON=false
expect "runs on one GPU, with its own C library" 0 'training over p2p +passed 1 of 1' \
  env GPUSIM_DEVICES=1 OWN_LIBC=1 "$2" "$kit/run" --quick
expect "needs a GPU" 1 'needs a GPU' env GPUSIM_DEVICES=0 "$2" "$kit/run"
for program in "$kit"/bin/*_tests; do cp /bin/false "$program"; done
expect "reports a failure" 1 'kernels +FAILED' env GPUSIM_DEVICES=1 "$2" "$kit/run" --quick

expect "says which transport GPUs use" 0 'apart +nccl: .*not yet passed' "$2" "$1/shardwise" info
expect "says what lacks peer access" 0 'p2p .*GPU 0 has no peer access to GPU 1' \
  env GPUSIM_PEER_FAULT=1 "$2" "$1/shardwise" info
finish
