#!/usr/bin/env bash
# pip_test.sh VENV
# Installs the package outside the checkout: from a wheel that is built from the sdist, and from a
# git URL, which has the last commit. It borrows only PyTorch from the environment VENV.
source "$(dirname "$0")/../cli/checks.sh"
checkout=$(realpath "$(dirname "$0")/../..")
python=$(realpath "$1")/bin/python
borrowed=$("$python" -c 'import site; print(site.getsitepackages()[0])')
cd "$work" || exit
cp "$checkout/examples/train_torch.py" .
unset PYTHONPATH

# This is about packaging, so it skips the optimizer. The second build is in the first one's cache.
export CMAKE_ARGS="-DSHARDWISE_CUDA=OFF -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_FLAGS_RELEASE=-O0"
export CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 TMPDIR=$work SKBUILD_BUILD_DIR=build

# try_out NAME REQUIREMENT
try_out() {
  local bin=$work/$1/bin
  "$python" -m venv --without-pip "$1"
  "$python" -m pip --python "$bin/python" install --quiet "$2" || { fail "installs from $1" && return; }
  expect "from $1, works without PyTorch" 0 "^2 $work/$1/" "$bin/shardwise" run -n 2 -- "$bin/python" -c \
    'import shardwise; print(f"{shardwise.Communicator().size} {shardwise.__file__}")'
  local site=$(echo "$work/$1"/lib/python*/site-packages)
  output=$(ldd "$site"/shardwise/_core*.so | grep -E 'hwy|xxhash|shardwise' | grep -v "=> $site/") &&
    fail "from $1, has its own libraries"
  [ -f "$site/shardwise/_core.pyi" ] && [ -f "$site/shardwise/py.typed" ] || fail "from $1, is typed"

  echo "$borrowed" >"$site/borrowed.pth"
  expect "from $1, runs the example" 0 'step 200 loss 0\.[01]' \
    "$bin/shardwise" run -n 2 -- "$bin/python" train_torch.py
  expect "from $1, is a backend that import torch knows and does not load" 0 'False shardwise' \
    "$bin/shardwise" run -n 2 -- "$bin/python" -c 'import sys, torch.distributed as dist
is_loaded = "shardwise" in sys.modules
dist.init_process_group("shardwise")
print(f"{is_loaded} {dist.get_backend()}")'
}

"$python" -m build --outdir dist "$checkout" >log 2>&1 || { output=$(tail -30 log) && fail "builds" && finish; }
try_out wheel "$(echo dist/*.whl)"
try_out git "git+file://$checkout"
[ $failures != 0 ] || echo "pip installs passed"
finish
