#!/usr/bin/env bash
# pip_test.sh VENV PYTHON_3.12 LATER_PYTHON CUDA
# Installs the package outside the checkout, in two ways. The first three arguments are prefixes.
# - Python 3.12 builds a wheel from the sdist and repairs it, and the later Python runs it. CUDA is
#   as for make.
# - VENV's Python installs from a git URL, which has the last commit, and borrows VENV's PyTorch.
source "$(dirname "$0")/../cli/checks.sh"
checkout=$(realpath "$(dirname "$0")/../..")
python=$(realpath "$1")/bin/python
builder=$(realpath "$2")/bin/python
later=$(realpath "$3")/bin/python
cuda=$4
borrowed=$("$python" -c 'import site; print(site.getsitepackages()[0])')
cd "$work" || exit
cp "$checkout/examples/train_torch.py" .
unset PYTHONPATH

# This is about packaging, so it skips the optimizer. The second build is in the first one's cache.
quickly="-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CXX_FLAGS_RELEASE=-O0"
export CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 TMPDIR=$work SKBUILD_BUILD_DIR=build

# install NAME PYTHON REQUIREMENT sets $bin and $site.
install() {
  bin=$work/$1/bin
  "$2" -m venv --without-pip "$1"
  "$builder" -m pip --python "$bin/python" install --quiet "$3" || { fail "installs from $1" && finish; }
  expect "from $1, works without PyTorch" 0 "^2 $work/$1/" "$bin/shardwise" run -n 2 -- "$bin/python" -c \
    'import shardwise; print(f"{shardwise.Communicator().size} {shardwise.__file__}")'
  site=$("$bin/python" -c 'import site; print(site.getsitepackages()[0])')
  output=$(ldd "$site"/shardwise/{_core*.so,bin/shardwise} | grep '=>' |
    grep -vE "=> $site/|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so") &&
    fail "from $1, has its own libraries"
  [ -f "$site/shardwise/_core.pyi" ] && [ -f "$site/shardwise/py.typed" ] || fail "from $1, is typed"
  output=$(diff -r -x __pycache__ "$checkout/python/shardwise/torch" "$site/shardwise/torch" | grep '^Only') &&
    fail "from $1, has the whole PyTorch layer"
}

{
  "$python" -m build --sdist --outdir dist "$checkout" &&
    CMAKE_ARGS="$quickly -DSHARDWISE_CUDA=$cuda" PYTHON=$builder "$checkout/tools/wheel" dist dist/*.tar.gz
} >log 2>&1 || { output=$(tail -30 log) && fail "builds" && finish; }
output=$(ls dist)
grep -q -- '-cp312-abi3-manylinux' <<<"$output" || fail "the wheel is for the stable ABI, and repaired"
install wheel "$later" "$(echo dist/*.whl)"
if [ "$cuda" = ON ]; then
  # A cubin is an ELF file, and names its architecture in its compiler's options.
  output=$(grep -aohE -- '-arch sm_[0-9]+' "$site"/shardwise/lib/libshardwise-cuda-*.so | sort -u)
  for architecture in $(nvcc --list-gpu-code | awk -F _ '$2 >= 75'); do
    grep -qx -- "-arch $architecture" <<<"$output" || fail "the wheel has machine code for $architecture"
  done
fi

CMAKE_ARGS="$quickly -DSHARDWISE_CUDA=OFF" install git "$python" "git+file://$checkout"
echo "$borrowed" >"$site/borrowed.pth"
expect "runs the example" 0 'step 200 loss 0\.[01]' \
  "$bin/shardwise" run -n 2 -- "$bin/python" train_torch.py
expect "is a backend that import torch knows and does not load" 0 'False shardwise' \
  "$bin/shardwise" run -n 2 -- "$bin/python" -c 'import sys, torch.distributed as dist
is_loaded = "shardwise" in sys.modules
dist.init_process_group("shardwise")
print(f"{is_loaded} {dist.get_backend()}")'
[ $failures != 0 ] || echo "pip installs passed"
finish
