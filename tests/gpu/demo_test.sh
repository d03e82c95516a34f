#!/usr/bin/env bash
# demo_test.sh BIN_DIR STEPS BATCH TRANSPORT...
# The demo's language model has the host's losses on two GPUs, at stages 2 and 3.
# The host's losses are read from the file HOST_LOSSES if there is one, and else written to it.
source "$(dirname "$0")/../cli/checks.sh"
bin=$1
steps=$2
options=(--steps "$steps" --batch "$3" --sample 1 "$work/text")
shift 3
for _ in $(seq 100); do echo "the quick brown fox jumps over the lazy dog"; done >"$work/text"

# train WHAT PROGRAM STAGE leaves the reported losses in $losses.
train() {
  expect "$1" 0 "step +$steps/$steps" "$bin/shardwise" run -n 2 -- "${@:4}" "$bin/$2" --stage "$3" "${options[@]}"
  losses=$(awk '$1 == "step" { print $4 }' <<<"$output")
}

record=${HOST_LOSSES:-$work/losses}
[ -f "$record" ] || { train "trains on the host" train_lm 2 && echo "$losses" >"$record"; }
on_host=$(<"$record")
awk 'NR == 1 { first = $1 } END { exit !($1 < first - 0.05) }' <<<"$on_host" || fail "learns"
for transport; do
  for stage in 2 3; do
    # With this, NCCL takes ranks that share a GPU for ranks on different machines.
    SHARDWISE_LOG=info SHARDWISE_TRANSPORT=$transport train "trains at stage $stage over $transport" \
      train_lm_cuda $stage sh -c 'NCCL_HOSTID=rank$RANK exec "$0" "$@"'
    grep -q "over $transport" <<<"$output" || fail "uses $transport"
    output=$(paste <(echo "$on_host") <(echo "$losses"))
    awk '{ gap = $1 - $2 } !(NF == 2 && gap < 0.002 && gap > -0.002) { exit 1 }' <<<"$output" ||
      fail "has the host's losses at stage $stage over $transport"
  done
done
finish
