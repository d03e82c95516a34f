#!/usr/bin/env bash
# examples_test.sh BIN_DIR SOURCE_DIR
source "$(dirname "$0")/checks.sh"
bin=$1
root=$2
run() { expect "$1" "$2" "$3" "$bin/shardwise" run -n 2 -- "${@:4}"; }

# The ranks pull toward 0 and 1.
run "the smallest example trains" 0 'w = 0\.50' "$bin/minimal"
[ "$(sed -n '/^```c$/,/^```$/{/^```/d;p}' "$root/README.md")" = "$(<"$root/examples/minimal.c")" ] ||
  fail "the README shows examples/minimal.c"

text="$work/a text é.txt"
for _ in $(seq 100); do echo "the quick brown fox jumps over the lazy dog"; done >"$text"
run "the language model learns a sentence" 0 'quick brown fox jumps' "$bin/train_lm" --steps 100 "$text"
grep -q 'tokens/s' <<<"$output" && grep -q 'per rank' <<<"$output" || fail "reports speed and memory"
for precision in bf16 fp16; do
  run "it learns it at stage 3 in $precision" 0 'quick brown fox jumps' \
    "$bin/train_lm" --steps 100 --stage 3 --precision $precision "$text"
done
run "refuses another precision" 1 'usage' "$bin/train_lm" --precision fp8

# Killed on 2 ranks at stage 2, it goes on with 3 at stage 3 from where it was.
saves="$work/saves é"
has_learned() { compgen -G "$saves/step-*0/shardwise-manifest.json" >/dev/null; }
"$bin/shardwise" run -n 2 -- "$bin/train_lm" --steps 1000 --checkpoints "$saves/" "$text" >/dev/null &
eventually "saves checkpoints" has_learned
kill -KILL $!
wait $! 2>/dev/null
steps=$(($(ls "$saves" | cut -d- -f2 | sort -n | tail -1) + 20))
expect "resumes on other ranks" 0 'Resumed after step [0-9]*0$' \
  "$bin/shardwise" run -n 3 -- "$bin/train_lm" --steps $steps --stage 3 --checkpoints "$saves" "$text"
grep -m 1 '^step' <<<"$output" | grep -q 'loss 0\.' || fail "keeps what it had learned"
[ "$(ls "$saves"/*/shardwise-manifest.json | wc -l)" = 2 ] || fail "keeps the last two checkpoints"

# Rank 0 fails once, and first removes the checkpoints, so that only the snapshot is left.
expect "resumes from a snapshot when its ranks are started again" 0 'Resumed after step 5$' \
  "$bin/shardwise" run -n 2 --max-restarts 1 -- sh -c '"$@" --checkpoints "$0" &&
    [ $TORCHELASTIC_RESTART_COUNT = 1 ] || { [ $RANK = 1 ] || { rm -r "$0"; exit 1; }; }' \
  "$work/restarted" "$bin/train_lm" --steps 5 --sample 0 "$text"
expect "says that no snapshots are held without our launcher" 0 'holds no snapshots' \
  "$bin/train_lm" --steps 3 --checkpoints "$work/alone" "$text"
[ "$(grep -c 'holds no snapshots' <<<"$output")" = 1 ] || fail "says that only once"

# The workers pull weight i toward i and i + 1.
expect "a main process drives its workers by RPC" 0 'w = 0\.50, 1\.50, \.\.\., 127\.50' \
  "$bin/rpc_train" "$work/by rpc"
grep -q 'step 100: loss 0.25' <<<"$output" && grep -q 'momentum is 0.00' <<<"$output" ||
  fail "collects their losses and state"
expect "and has them save it" 0 '"w" F32\[128\]' "$bin/shardwise" checkpoint inspect "$work/by rpc"
expect "and hears why they cannot" 1 'rank 0 exited .* "save" on worker1 failed: .*dev/null' \
  "$bin/rpc_train" /dev/null/saves

printf 'x' >"$work/tiny"
run "takes a tiny file" 0 'loss' "$bin/train_lm" --steps 2 "$work/tiny"
: >"$work/empty"
run "refuses an empty file" 1 'is empty' "$bin/train_lm" "$work/empty"
run "names a missing file" 1 'absent: No such file' "$bin/train_lm" "$work/absent"
run "names a folder" 1 'Is a directory' "$bin/train_lm" "$work"
run "refuses a bad number" 1 'usage' "$bin/train_lm" --steps many
finish
