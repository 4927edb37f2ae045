"""Ops that an exporter may replace, because loops and native kernels cannot be traced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Replacements = Mapping[Callable[..., Any], Callable[..., Any]]

_replacements: ContextVar[Replacements | None] = ContextVar("replacements", default=None)


def replaceable(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function or method, so that `replaced` can put another in its place."""

    @wraps(op)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (_replacements.get() or {}).get(call, op)(*args, **kwargs)

    return call


@contextmanager
def replaced(replacements: Replacements) -> Iterator[None]:
    """Call each value in place of its key, a `replaceable` op, in this block and this thread."""
    token = _replacements.set({**(_replacements.get() or {}), **replacements})
    try:
        yield
    finally:
        _replacements.reset(token)
