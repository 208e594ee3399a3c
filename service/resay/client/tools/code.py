"""What a Python function computes, as plain values that are the same in every process."""

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

from resay.core import jsontext

_CONSTANTS = (str, bytes, int, float, complex, type(None), PurePath, Enum)
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def describe_code(tool: Any) -> list[Any]:
    """Its bytecode, the constants that it reads, and the same for its helpers in its module.

    Lists, dicts and other objects are data that it looks things up in, like a database. They
    count only where a `functools.partial` has bound them.
    """
    return list(_parts(tool, set()))


def _parts(function: Any, seen: set[FunctionType]) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield list(map(_bound, function.args))
        yield {name: _bound(value) for name, value in function.keywords.items()}
        yield from _parts(function.func, seen)
    elif hasattr(function, "__wrapped__") and not inspect.ismethod(function):
        yield from _parts(function.__wrapped__, seen)
    elif isinstance(function, FunctionType):
        yield from _of_function(function, None, seen)
    elif inspect.ismethod(function):
        yield from _of_function(inspect.unwrap(function.__func__), function.__self__, seen)
    elif isinstance(call := inspect.getattr_static(type(function), "__call__", None), FunctionType):
        yield from _of_function(call, function, seen)
    else:  # a class, or a function that is written in C
        yield f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def _of_function(function: Any, owner: object, seen: set[FunctionType]) -> Iterator[Any]:
    """`owner` is the `self` of a method."""
    if function in seen or not isinstance(function, FunctionType):
        return
    seen.add(function)
    yield _bytecode(function.__code__)
    yield _constant((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
    for name, value in _values_read(function, owner):
        helper = getattr(value, "__wrapped__", value)
        if isinstance(helper, FunctionType) and (
            helper.__module__ == function.__module__ or name in function.__code__.co_freevars
        ):
            yield from _of_function(inspect.unwrap(helper), owner, seen)
        elif (constant := _constant(value)) is not None:
            yield name, constant


def _values_read(function: FunctionType, owner: object) -> Iterator[tuple[str, Any]]:
    """What a function reads from its closure, its module and `self`, and never assigns."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            closure[name] = cell.cell_contents
    scopes: tuple[Mapping[str, Any], ...] = (closure, function.__globals__)
    for name in _names_read(function.__code__):
        yield from ((name, scope[name]) for scope in scopes if name in scope)
        if owner is not None:
            yield name, inspect.getattr_static(owner, name, Ellipsis)


@functools.lru_cache(maxsize=1024)
def _names_read(code: CodeType) -> list[str]:
    codes = list(_with_inner(code))
    steps = (step for each in codes for step in dis.get_instructions(each))
    assigned = {step.argval for step in steps if step.opname in _ASSIGNMENTS}
    return sorted({*code.co_freevars, *(n for each in codes for n in each.co_names)} - assigned)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_inner(each)


def _bytecode(code: CodeType) -> list[Any]:
    """The bytecode without file names and line numbers, so that moving code changes nothing."""
    return [
        (each.co_code, each.co_names, each.co_varnames, list(map(_constant, each.co_consts)))
        for each in _with_inner(code)
    ]


def _constant(value: object) -> Any:
    """A value that cannot change, as text or a list of such. None for any other."""
    if isinstance(value, tuple):
        return list(map(_constant, value))
    if isinstance(value, frozenset):
        return sorted(map(repr, map(_constant, value)))
    return repr(value) if isinstance(value, _CONSTANTS) else None


def _bound(value: object) -> Any:
    with suppress(TypeError, RecursionError):
        jsontext.require_json(value)
        return repr(value)
    return _constant(value) or type(value).__qualname__
