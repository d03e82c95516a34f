# Helpers for the tests that run whole programs.
set -u
failures=0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
  echo "FAILED: $1"
  echo "${output-}"
  failures=$((failures + 1))
}

# expect WHAT STATUS PATTERN COMMAND... leaves the command's output in $output. STATUS is a glob.
expect() {
  local what=$1 status=$2 pattern=$3 start=$SECONDS
  shift 3
  output=$(timeout -s KILL 200 "$@" 2>&1)
  local actual=$?
  [[ $actual = $status && $SECONDS -lt $((start + 200)) ]] && grep -qE -- "$pattern" <<<"$output" || fail "$what (status $actual)"
}

# eventually WHAT COMMAND... waits for a command to succeed.
eventually() {
  local what=$1
  shift
  for _ in $(seq 600); do
    "$@" && return
    sleep 0.1
  done
  fail "$what"
}

finish() { exit $((failures > 0)); }
