#!/usr/bin/env bash
# launcher_test.sh BIN_DIR
source "$(dirname "$0")/checks.sh"
shardwise=$1/shardwise
run() { expect "$1" "$2" "$3" "$shardwise" run "${@:4}"; }

run "sets torchrun's variables" 0 . -n 3 -- \
  sh -c 'echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $((MASTER_PORT > 0))'
[ "$(sort <<<"$output")" = "$(printf '%s 3 3 127.0.0.1 1\n' '0 0' '1 1' '2 2')" ] ||
  fail "gives each rank its number"
run "passes arguments as they are" 0 '^<-n><a b><><\$x;><--><--help><\[é,2\]>$' -n 1 -- \
  printf '<%s>' -n 'a b' '' '$x;' -- --help '[é,2]'
run "works without --" 0 '^hello$' -n 1 echo hello

run "needs a number of ranks" 2 'required' -- true
run "needs a sensible number" 2 'range' -n 0 -- true
run "needs a program" 2 'program' -n 2
run "refuses an unknown option" 2 'typo' -n 2 --typo -- true
run "names a missing program once" 127 'cannot run no-such-program' -n 3 -- no-such-program
[ "$(wc -l <<<"$output")" = 1 ] || fail "repeats itself"

run "reports the first failure and stops the rest, even a deaf rank" 7 'rank 1 exited with status 7' \
  -n 3 --grace 1 -- sh -c 'case $RANK in
    0) exec sleep 1000 ;;
    1) until [ -e "$0" ]; do sleep 0.05; done; exit 7 ;;
    2) trap "" TERM; touch "$0"; exec sleep 1000 ;;
  esac' "$work/deaf"
run "reports a signal" 137 'rank 0 was killed by signal 9' -n 1 -- sh -c 'kill -9 $$'

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }
for signal in TERM KILL; do
  "$shardwise" run -n 2 -- sh -c 'sleep 1000 & echo $! > "$0$RANK"; wait' "$work/$signal" &
  for rank in 0 1; do eventually "starts" test -s "$work/$signal$rank"; done
  kill -$signal $!
  wait $! && fail "hides SIG$signal"
  for rank in 0 1; do eventually "leaves nothing that a rank started after SIG$signal" has_ended "$(<"$work/$signal$rank")"; done
done

run "waits for the grace that it is given" 3 'saved' -n 2 --grace 100 -- sh -c 'case $RANK in
    0) trap "sleep 4; echo saved; exit" TERM; touch "$0"; sleep 1000 & wait ;;
    1) until [ -e "$0" ]; do sleep 0.05; done; exit 3 ;;
  esac' "$work/grace"
expect "passes on a terminal's Ctrl-C once" 0 'told 1 1, status -2' \
  python3 "$(dirname "$0")/press_ctrl_c.py" "$shardwise"

# told WHAT SIGNAL TARGET WRAPPER...: the rank must get the signal, and only once.
told() {
  local count='trap "echo >> $0" INT TERM; : > "$0"; until [ -s "$0" ]; do sleep 0.05; done; sleep 0.5'
  rm -f "$work/told"
  setsid "$shardwise" run -n 1 --grace 60 -- "${@:4}" bash -c "$count" "$work/told" 2>/dev/null &
  eventually "starts" test -e "$work/told"
  kill -"$2" -- "$3$!"
  wait $! 2>/dev/null
  [ "$(wc -l <"$work/told")" = 1 ] || fail "$1"
}
told "does not repeat a signal to its whole group" TERM -
told "reaches a rank in a group of its own" TERM - setsid
told "reaches a rank behind a shell" INT '' bash -c '"$@"; true' shell

mkfifo "$work/unread"
exec 5<>"$work/unread"
"$shardwise" run -n 1 --tag -- sh -c 'touch "$0"; exec yes' "$work/talks" >&5 2>/dev/null &
eventually "starts" test -e "$work/talks"
kill -TERM $!
eventually "ends though nobody reads its output" has_ended $!
exec 5<&-
run "tags what a rank's helper writes last" 0 '\[0\] late' -n 1 --tag -- sh -c '(sleep 0.2; echo late) &'

cores='grep Cpus_allowed_list /proc/self/status'
own=$($cores)
if [ "$(nproc)" -ge 2 ]; then
  run "binds ranks" 0 . -n 2 -- $cores
  [ "$(sort -u <<<"$output" | grep -cvxF "$own")" = 2 ] || fail "gives each rank its own cores"
fi
for options in "-n 2 --no-bind" "-n $(($(nproc --all) + 1))"; do
  run "leaves ranks unbound with $options" 0 . $options -- $cores
  [ "$(sort -u <<<"$output")" = "$own" ] || fail "binds with $options"
done

"$shardwise" run -n 3 --tag -- sh -c 'printf a; sleep 0.1; seq 20000; printf "é$RANK" >&2' \
  >"$work/out" 2>"$work/err"
[ "$(sed -n 's/^\[2\] //p' "$work/out")" = "a$(seq 20000)" ] && [ "$(wc -l <"$work/out")" = 60000 ] ||
  fail "tags whole lines"
[ "$(sort "$work/err")" = "$(printf '[%s] é%s\n' 0 0 1 1 2 2)" ] || fail "tags errors, and a last half line"
run "needs a master for several machines" 2 'master' -n 1 --machines 2 --machine 0 -- true
run "needs a sensible one" 2 'HOST:PORT' -n 1 --master nowhere -- true

jobs=()
for job in 1 2 3 4 5 6 7 8; do
  "$shardwise" run -n 2 -- "$1/minimal" >"$work/job$job" &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job" || fail "keeps simultaneous jobs apart"; done

expect "describes the host" 0 'host .* vector instructions' "$shardwise" info
expect "finds shared memory" 0 'shm +host buffers' "$shardwise" info
expect "says why CUDA is unavailable" 0 'cuda +unavailable: .+' env CUDA_VISIBLE_DEVICES= "$shardwise" info
finish
