#!/usr/bin/env bash
# manual_test.sh BIN_DIR SOURCE_DIR [COMPILER_FLAG...]
# Compiles the manual's C, runs the port of a C framework, and checks the manual's links and what it
# shows of a plan. A page whose headers this build lacks is left out. tests/python/test_manual.py
# runs the manual's Python.
source "$(dirname "$0")/checks.sh"
root=$2
compiled=0

# Writes a page's C to page.c. A block that does not begin a file, a type or a function becomes the
# body of a function.
extract_c() {
  awk -v page="$1" '
    /^```c$/ { inside = 1; is_first = 1; next }
    inside && /^```$/ { inside = 0; if (is_body) print "}"; next }
    !inside { next }
    is_first { is_body = !/^(#include|typedef|static)/; is_first = 0
               if (is_body) print "void block_" NR "(void) {"; print "#line " NR " \"" page "\"" }
    { print }' "$1" >"$work/page.c"
}

for page in "$root"/docs/*.md; do
  grep -q '^```c$' "$page" || continue
  extract_c "$page"
  flags=(-std=c99 -Wall -Wno-unused -Werror -fsyntax-only -I"$root/include" "${@:3}")
  if cc "${flags[@]}" -include "$root/tests/cli/manual_context.h" "$work/page.c" 2>"$work/log"; then
    compiled=$((compiled + 1))
  elif [ -z "${CI-}" ] && grep -qE '(mpi|cuda_runtime_api)\.h.*(No such file|not found)' "$work/log"; then
    echo "$page is left out"
  else
    output=$(<"$work/log") && fail "the C of $page compiles"
  fi
done
[ $compiled -ge 5 ] || fail "the manual's C is found"

# holds CONDITION tells whether a comparison of floats is true.
holds() { awk "BEGIN { exit !($1) }"; }

port=$root/docs/porting-c.md
extract_c "$port"
output=$(cc -std=c99 -O2 -Wall -Werror -I"$root/include" -I"$work" -o "$work/ported" \
  "$root/tests/cli/ported_framework.c" -L"$1" -Wl,-rpath,"$1" -lshardwise -lm 2>&1) ||
  fail "the ported framework builds"
for step in 0 1 2 3 4; do
  expect "step $step of the port runs" 0 '^[0-9. ]+$' \
    "$1/shardwise" run -n 2 -- "$work/ported" $step
  read -r first_loss loss bytes <<<"$output"
  [ $step != 0 ] || original_loss=$loss
  holds "$loss < $first_loss / 2 && ($loss / $original_loss - 1)^2 < 1e-4^2" ||
    fail "step $step of the port learns as the original does, to a loss of $original_loss"
  shown=$(grep "^| $step |" "$port" | cut -d '|' -f 5)
  holds "($bytes - $shown)^2 < 1" || fail "step $step of the port takes $shown bytes a parameter"
done

for page in "$root"/{.,docs,third_party}/*.md; do
  for link in $(grep -oP '\]\(\K[^)]+' "$page" | grep -v '^http'); do
    file=${link%#*}
    target=$(dirname "$page")/${file:-$(basename "$page")}
    [ -e "$target" ] || fail "$page links to $link"
    [[ $link != *\#* ]] || grep '^#' "$target" | sed 's/^#* //; s/[^[:alnum:] _-]//g; s/ /-/g' |
      grep -qixF "${link#*#}" || fail "$page links to the heading $link"
  done
done

command=$(grep -oP '^    \$ shardwise \Kplan.*' "$root/docs/memory.md")
# shellcheck disable=SC2086
output=$(diff <(grep -E '^    (ddp|zero).* B|^    (ddp|zero).*iB' "$root/docs/memory.md" | cut -c 5-) \
  <("$1/shardwise" $command | grep -E '^(ddp|zero).*iB')) || fail "the plan is as shown"
finish
