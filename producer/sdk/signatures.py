"""Lets several methods take the arguments that one class declares."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
O = TypeVar("O")  # noqa: E741
R = TypeVar("R")
S = TypeVar("S")


def taking(
    options: Callable[P, O],
) -> Callable[[Callable[[S, O], R]], Callable[Concatenate[S, P], R]]:
    """The method gets an `options` object, and its callers and their tools see its parameters."""

    def decorate(method: Callable[[S, O], Any]) -> Any:
        def call(self: S, *args: Any, **keywords: Any) -> Any:
            return method(self, options(*args, **keywords))

        async def call_async(self: S, *args: Any, **keywords: Any) -> Any:
            return await call(self, *args, **keywords)

        own = inspect.signature(method)
        parameters = [own.parameters["self"], *inspect.signature(options).parameters.values()]
        wrapper: Any = call_async if inspect.iscoroutinefunction(method) else call
        functools.update_wrapper(wrapper, method)
        wrapper.__signature__ = own.replace(parameters=parameters)
        return wrapper

    return decorate
