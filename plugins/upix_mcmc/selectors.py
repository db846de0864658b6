"""Which latents a step of a regime moves."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


class Selector:
    """A predicate on a site's name. `~selector` is its complement."""

    def __call__(self, name: str) -> bool:
        raise NotImplementedError

    def __invert__(self) -> Selector:
        return Complement(self)


@dataclass(frozen=True)
class Variables(Selector):
    """The sites whose whole name matches a regular expression; by default, all."""

    regex: str = ".*"

    def __post_init__(self) -> None:
        re.compile(self.regex)

    def __call__(self, name: str) -> bool:
        return bool(re.fullmatch(self.regex, name, re.DOTALL))


@dataclass(frozen=True, init=False)
class VariableSet(Selector):
    """The sites with exactly these names."""

    names: frozenset[str]

    def __init__(self, *names: str) -> None:
        object.__setattr__(self, "names", frozenset(names))

    def __call__(self, name: str) -> bool:
        return name in self.names


@dataclass(frozen=True)
class Where(Selector):
    """The sites whose name satisfies `predicate`."""

    predicate: Callable[[str], Any]

    def __call__(self, name: str) -> bool:
        return bool(self.predicate(name))


@dataclass(frozen=True)
class Complement(Selector):
    """The sites that `selector` leaves out."""

    selector: Any

    def __call__(self, name: str) -> bool:
        return not as_selector(self.selector)(name)


def as_selector(choice: Any) -> Selector:
    """Convert a regular expression, a collection of names or a predicate to a `Selector`."""
    if isinstance(choice, Selector):
        return choice
    if isinstance(choice, str):
        return Variables(choice)
    if isinstance(choice, Collection):
        return VariableSet(*choice)
    if callable(choice) and not isinstance(choice, type):
        return Where(choice)
    raise TypeError(f"Select sites by Variables(regex), names or a predicate, not by {choice!r}.")
