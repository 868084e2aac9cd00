"""A decorator that lets type checkers see a method's `**options`."""

from collections.abc import Callable
from typing import Concatenate, Protocol


class _OptionsDecorator[**P](Protocol):
    def __call__[S, A, R](
        self, method: Callable[Concatenate[S, A, ...], R], /
    ) -> Callable[Concatenate[S, A, P], R]: ...


def with_options_of[**P](options: Callable[P, object]) -> _OptionsDecorator[P]:
    """Give a method's `**options` the keywords of `options`, so that they are declared once."""
    return lambda method: method
