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
printf 'x' >"$work/tiny"
run "takes a tiny file" 0 'loss' "$bin/train_lm" --steps 2 "$work/tiny"
: >"$work/empty"
run "refuses an empty file" 1 'is empty' "$bin/train_lm" "$work/empty"
run "names a missing file" 1 'absent: No such file' "$bin/train_lm" "$work/absent"
run "names a folder" 1 'Is a directory' "$bin/train_lm" "$work"
run "refuses a bad number" 1 'usage' "$bin/train_lm" --steps many
finish
