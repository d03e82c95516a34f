"""Every public name has a docstring that describes each argument, since the reference is those."""

import ast
import functools
import importlib
import inspect
import re
import typing

import pytest

MODULES = [
    "shardwise",
    "shardwise.protocols",
    "shardwise.torch",
    "shardwise.transformers",
    "shardwise.accelerate",
    "shardwise.lightning",
    "shardwise.pytorch_lightning",
]
# Only the library calls the constructors of these.
NOT_MADE_BY_USERS = {"RpcFuture", "ShardedOptimizer"}


def entries(doc, *titles):
    """Returns the names that have a description in these sections of a Google-style docstring."""
    names = set()
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:(?: +.*)?(?:\n|\Z))+)"
    for section in re.findall(pattern, inspect.cleandoc(doc), re.MULTILINE):
        for entry in re.findall(r"^    (\S[^:\n]*):(?= +\S|\n {5,}\S)", section, re.MULTILINE):
            names |= {name.strip("* ") for name in entry.partition(" (")[0].split(",")}
    return names


def signature(function):
    """Returns the names of a function's arguments, and the name of its `**` argument or None."""
    if hasattr(function, "__nb_signature__"):  # nanobind's text has placeholders for the defaults.
        ((text, *_),) = function.__nb_signature__
        found = ast.parse(re.sub(r"\\=?\d+", "...", text) + ": ...").body[0].args
        every = [*found.posonlyargs, *found.args, found.vararg, *found.kwonlyargs, found.kwarg]
        names, rest = [each.arg for each in every if each], found.kwarg and found.kwarg.arg
    else:
        found = inspect.signature(function).parameters
        names = list(found)
        rest = next((name for name, each in found.items() if each.kind is each.VAR_KEYWORD), None)
    return set(names) - {"self", "cls"}, rest


def unpacked_keys(function, rest):
    """Returns the keys of the `TypedDict` in `**rest: Unpack[...]`, or nothing."""
    annotation = getattr(function, "__annotations__", {}).get(rest)
    if typing.get_origin(annotation) is not typing.Unpack:
        return set()
    return set(typing.get_args(annotation)[0].__annotations__)


def own_doc(thing):
    if hasattr(thing, "__nb_signature__"):  # Its __doc__ starts with the signature.
        return thing.__nb_signature__[0][1] or ""
    if isinstance(thing, property) and hasattr(thing.fget, "__nb_signature__"):
        return own_doc(thing.fget)
    doc = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    is_generated = inspect.isclass(thing) and (doc or "").startswith(f"{thing.__name__}(")
    return "" if is_generated else doc or ""  # A dataclass makes one up.


def argument_gaps(name, function, doc):
    arguments, rest = signature(function)
    described = entries(doc, "Args", "Keyword Args")
    keys = unpacked_keys(function, rest)
    if keys and keys <= described:
        described.add(rest)
    for argument in sorted(arguments - described):
        yield f"{name} does not describe {argument}"
    if rest is None:
        for argument in sorted(described - arguments):
            yield f"{name} describes {argument}, which it does not take"


def function_gaps(name, function):
    if not own_doc(function).strip():
        yield f"{name} has no docstring"
    elif not isinstance(function, property | functools.cached_property):
        yield from argument_gaps(name, function, own_doc(function))


def class_gaps(name, cls, package):
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]
    theirs = [base for base in cls.__mro__ if base not in ours]
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    if not own_doc(cls).strip():
        yield f"{name} has no docstring"
    # nanobind's classes without a constructor have a slot in its place, and protocols a stand-in.
    is_own = "__init__" in members and not hasattr(members["__init__"], "__objclass__")
    if is_own and typing.Protocol not in cls.__bases__ and name not in NOT_MADE_BY_USERS:
        doc = "\n\n".join(inspect.cleandoc(own_doc(each)) for each in (cls, members["__init__"]))
        if "Attributes:" in doc and hasattr(cls, "__dataclass_fields__"):
            doc = doc.replace("Attributes:", "Args:")
        yield from argument_gaps(name, members["__init__"], doc)
    for key, member in members.items():
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        is_method = callable(member) and not inspect.isclass(member)
        is_property = isinstance(member, property | functools.cached_property)
        if key.startswith("_") or not (is_method or is_property):
            continue
        # An override means what the framework's own documentation says.
        if not any(key in vars(base) for base in theirs):
            yield from function_gaps(f"{name}.{key}", member)


def gaps(name, thing, package="shardwise"):
    """Returns a line for each thing that the documentation of a class or a function lacks."""
    if inspect.isclass(thing):
        return list(class_gaps(name, thing, package))
    return list(function_gaps(name, thing))


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_describes_its_arguments(name):
    module = importlib.import_module(name)
    assert module.__doc__
    assert module.__all__
    found = [gap for each in module.__all__ for gap in gaps(each, getattr(module, each))]
    assert not found, "\n".join(found)


def test_what_a_class_lacks_is_noticed():
    class Sample(dict):
        """A class whose documentation has gaps.

        Args:
            first: It is described.
            gone: It is not an argument.
        """

        def __init__(self, first, second): ...

        def keys(self): ...

        def bare(self): ...

        @property
        def size(self): ...

        @staticmethod
        def partly(first, *more, empty, late):
            """Describes some of its arguments.

            Args:
                first: It has two lines, and
                    late: is no entry.
                *more: They are described.
                empty:

            Returns:
                late: This is not in the right section.
            """

    assert gaps("Sample", Sample, package=__name__) == [
        "Sample does not describe second",
        "Sample describes gone, which it does not take",
        "Sample.bare has no docstring",
        "Sample.size has no docstring",
        "Sample.partly does not describe empty",
        "Sample.partly does not describe late",
    ]


def test_what_the_extension_module_lacks_is_noticed():
    from shardwise import _core

    # nanobind makes up a __doc__ from the signature, which must not count.
    assert gaps("RpcCall", _core.RpcCall) == [
        "RpcCall has no docstring",
        "RpcCall.wait has no docstring",
    ]
    assert "RpcWorker.names has no docstring" in gaps("RpcWorker", _core.RpcWorker)
    assert "RpcWorker does not describe port" in gaps("RpcWorker", _core.RpcWorker)
