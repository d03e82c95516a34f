#!/usr/bin/env bash
# kit_test.sh BUILD_DIR PYTHON SIMULATOR
# Packs the GPU kit, moves it to a clean folder and runs some of each part on the simulator.
source "$(dirname "$0")/../cli/checks.sh"
simulator=$3
[ -x "$simulator" ] || { echo "CUDA is skipped: the simulator needs CUDA 13." && exit 77; }
expect "packs" 0 'has [0-9]+ MiB' "$(dirname "$0")/../../tools/gpu-kit/pack" "$1" "$work/packed" "$2"
kit="$work/a kit"
mv "$work/packed" "$kit"
run=("$simulator" "$2" "$kit/run" --out "$work/out")
export GPUSIM_DEVICES=1
unset PYTHONPATH

has_rows() {
  for row; do grep -qE "$row" "$work/out/table.txt" || fail "has the row $row"; done
}

output=$(LD_LIBRARY_PATH=$kit/bin:$kit/lib ldd "$kit"/bin/* "$kit"/python/shardwise/*.so | grep ' => ' |
  grep -vE "=> $kit/|libnccl|lib(c|m|dl|pthread|rt|stdc\+\+|gcc_s)\.so") && fail "has its own libraries"

expect "has what its package and its tests import" 0 '^imported' \
  env PYTHONPATH="$kit/python" "$2" -S -c 'import shardwise, pytest_timeout; print("imported")'

expect "runs part 1 on two GPUs" 0 '^Part 1, on 2 x gpusim.*SIMULATOR' \
  env GPUSIM_DEVICES=2 "${run[@]}" 1 --only 'smoke|benchmark|profile'
has_rows 'smoke test +passed 1,' 'update, 1/8 of a bucket .*device copy' 'adamw/bf16 .*device copy' CUB \
  'PyTorch, folded' 'GPT-2 step, stage 3 .*fused AdamW' "host's share" 'reduce \+ update .*over NCCL' \
  'all_gather .*sw_comm_alloc' 'profile .*left out'
output=$(ls "$work/out" && tar -tzf "$work/out/logs.tar.gz")
[ "$(ls "$work/out" | xargs)" = "logs.tar.gz table.txt" ] && grep -q 'smoke-test/.*\.log' <<<"$output" ||
  fail "leaves a table and an archive"

expect "runs part 2" 0 '^Part 2' "${run[@]}" 2 --only 'test_checkpoints|test_pretrained|demo over nccl|FirstCall'
has_rows 'PyTorch +passed [1-9]' 'pretrained models +passed [1-9]' \
  'demo over nccl +passed 1,' "NCCL's habits +passed 1,"
expect "runs part 3" 0 '^Part 3' "${run[@]}" 3 --only 'Windows.WritesHave|Graphs.Collectives'
has_rows 'collectives +passed 1,' 'graphs.* +passed 1,'
expect "says what it lacks" 1 'need a GPU' env GPUSIM_DEVICES=0 "${run[@]}" 3

# A program whose first test hangs, whose second fails and whose third passes.
cat >"$kit/bin/kernel_tests" <<'END'
#!/bin/sh
case $1 in
  --gtest_list_tests) printf 'Fake.\n  Hangs\n  Fails\n  Passes\n' ;;
  *Hangs) sleep 1000 ;;
  *Fails) exit 1 ;;
esac
END
expect "runs out of time" 3 'UNFINISHED 1 of 1' "${run[@]}" 1 --only Hangs --seconds 3
sed -i 's/^TEST_SECONDS = .*/TEST_SECONDS = 3/' "$kit/parts.py"
expect "goes on after a hang" 1 'passed 1, failed 2' "${run[@]}" 1 --only Fake --workers 1
has_rows 'HUNG Fake.Hangs' 'FAILED Fake.Fails'

unset GPUSIM_DEVICES
expect "says which transport GPUs use" 0 'apart +nccl: .*not yet passed' "$simulator" "$1/bin/shardwise" info
expect "says what lacks peer access" 0 'p2p .*GPU 0 has no peer access to GPU 1' \
  env GPUSIM_PEER_FAULT=1 "$simulator" "$1/bin/shardwise" info
finish
