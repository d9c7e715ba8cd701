"""Context managers that answer any other use with the statement to write."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Unentered:
    def __init__(self, manager: Any, advice: str) -> None:
        self._manager = manager
        self._advice = advice

    def _refuse(self, *arguments: object) -> NoReturn:
        raise TypeError(self._advice)

    __await__ = __iter__ = __aiter__ = __next__ = __anext__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name!r} is not there yet: {vars(self).get('_advice')}")


class _AsyncOnly(_Unentered):
    __enter__ = __exit__ = _Unentered._refuse

    def __aenter__(self) -> Any:
        return self._manager.__aenter__()

    def __aexit__(self, *error: Any) -> Any:
        return self._manager.__aexit__(*error)


class _BlockingOnly(_Unentered):
    __aenter__ = __aexit__ = _Unentered._refuse

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self._manager.__exit__(*error)


def on_misuse(advice: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a function that returns a context manager. Type checkers see no difference."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def guarded(*arguments: P.args, **keywords: P.kwargs) -> Any:
            manager = function(*arguments, **keywords)
            guard = _AsyncOnly if isinstance(manager, AbstractAsyncContextManager) else _BlockingOnly
            return guard(manager, advice)

        return guarded

    return decorate
