#!/usr/bin/env bash
# manual_test.sh BIN_DIR SOURCE_DIR [COMPILER_FLAG...]
# Compiles the manual's C, and checks its links and what it shows of a plan. A page whose headers
# this build lacks is left out. tests/python/test_manual.py runs its Python.
source "$(dirname "$0")/checks.sh"
root=$2
compiled=0

for page in "$root"/docs/*.md; do
  grep -q '^```c$' "$page" || continue
  # A block that does not begin a file or a function becomes the body of one.
  awk -v page="$page" '
    /^```c$/ { inside = 1; is_first = 1; next }
    inside && /^```$/ { inside = 0; if (is_body) print "}"; next }
    !inside { next }
    is_first { is_body = !/^(#include|static)/; is_first = 0
               if (is_body) print "void block_" NR "(void) {"; print "#line " NR " \"" page "\"" }
    { print }' "$page" >"$work/page.c"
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
