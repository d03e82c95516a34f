"""Released signatures and options still take what they took.

As a script, it records today's in names.txt. The files of earlier releases are never rewritten.
"""

import ast
import functools
import inspect
import re
import subprocess
from pathlib import Path

import pytest

import shardwise
import shardwise.protocols

RELEASED = Path(__file__).parents[1] / "release"
PACKAGE = Path(shardwise.__file__).parent
STUB = ast.parse((PACKAGE / "_core.pyi").read_text())
NEED_ACCELERATE = ("accelerate", "transformers")
NOT_MADE_BY_USERS = {"RpcFuture", "RpcRequest", "ShardedOptimizer", *shardwise.protocols.__all__}


def parameters(function, qualified_name):
    """As "a, b=, *, c=". Compiled functions have theirs only in the stub."""
    if not inspect.isfunction(function):
        node = STUB
        for name in qualified_name.split("."):
            node = {getattr(each, "name", None): each for each in node.body}[name]
        node.args.defaults = [ast.Constant(0) for _ in node.args.defaults]
        node.args.kw_defaults = [each and ast.Constant(0) for each in node.args.kw_defaults]
        for argument in ast.walk(node.args):
            argument.annotation = None
        function = eval(f"lambda {ast.unparse(node.args)}: None")
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else 0)
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def describe(name, value):
    if inspect.isclass(value):
        yield name
        ours = [each for each in value.__mro__ if each.__module__.startswith("shardwise")]
        theirs = {member for each in value.__mro__ if each not in ours for member in vars(each)}
        members = {m for each in ours for m in (*vars(each), *inspect.get_annotations(each))}
        is_own = "__init__" in members and not hasattr(value.__init__, "__objclass__")
        if is_own and value.__name__ not in NOT_MADE_BY_USERS:
            yield from describe(f"{name}.__init__", value.__init__)
        for member in members - theirs:
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))
    elif callable(value):
        function = inspect.unwrap(getattr(value, "__func__", value))
        yield name + parameters(function, function.__qualname__)
    else:
        yield name


def describe_command(*words):
    command = [PACKAGE / "bin" / "shardwise", *words, "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    options, _, commands = text.partition("Subcommands:")
    for spellings in re.findall(r"(?m)^  (-[-\w,]+)", options):
        yield from (" ".join(["shardwise", *words, option]) for option in spellings.split(","))
    for word in re.findall(r"(?m)^  (\w+)", commands):
        yield from describe_command(*words, word)


@functools.cache
def todays(submodules=shardwise._ON_DEMAND):
    lines = set(describe_command())
    for module in [shardwise, *(getattr(shardwise, name) for name in submodules)]:
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    return sorted(lines)


def split(line):
    name, _, rest = line.partition("(")
    return name, re.findall(r"[^, )]+", rest)


def still_takes(old, new):
    """New parameters have defaults, and follow those that could be given by position."""
    positional = next((i for i, each in enumerate(old) if each.startswith("*")), len(old))
    old, new = ({each.rstrip("="): each.endswith("=") for each in side} for side in (old, new))
    return (
        list(old)[:positional] == list(new)[:positional]
        and all(name in new and new[name] >= old[name] for name in old if name != "*")
        and all(name in old or new[name] or name.startswith("*") for name in new)
    )


def expect_only_grown(record, submodules):
    """Checks the command, the package itself and these of its submodules."""
    others = tuple(f"shardwise.{name}." for name in set(shardwise._ON_DEMAND) - set(submodules))
    lines = (RELEASED / record).read_text().splitlines()
    released = dict(split(line) for line in lines if not line.startswith(others))
    now = dict(map(split, todays(submodules)))
    assert f"shardwise.{submodules[-1]}.shard" in released
    assert [name for name in released if name not in now] == []
    assert [name for name, old in released.items() if not still_takes(old, now[name])] == []


@pytest.mark.parametrize("record", ["names-1.0.txt", "names.txt"])
def test_what_was_released_has_only_grown(record):
    expect_only_grown(record, tuple(n for n in shardwise._ON_DEMAND if n not in NEED_ACCELERATE))


def test_what_was_released_for_hugging_face_has_only_grown():
    pytest.importorskip("accelerate")  # The environment with the oldest PyTorch lacks it.
    expect_only_grown("names.txt", NEED_ACCELERATE)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("a, b=, d=, *, c=", True),
        ("a=, b=, c=", True),
        ("a, *, b=, c=", False),
        ("b, a, *, c=", False),
        ("a, b, *, c=", False),
        ("a, b=", False),
        ("a, b=, *, c=, d", False),
    ],
)
def test_a_break_is_noticed(new, is_compatible):
    assert still_takes(["a", "b=", "*", "c="], new.split(", ")) == is_compatible


if __name__ == "__main__":
    (RELEASED / "names.txt").write_text("\n".join([*todays(), ""]))
