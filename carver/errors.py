"""The errors that carver raises on purpose. Anything else that escapes is a bug in carver."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

_LONGEST_SHOWN = 200


class CarverError(Exception):
    """The base of all of carver's errors."""


class Unsupported(CarverError):
    """A well-formed request that carver cannot serve. The message names the value, the limit and the remedy."""


class InvalidArgument(CarverError, ValueError):
    """A malformed request: an unknown name, a damaged hint, a tensor that does not fit the kernel."""


class Unavailable(CarverError, RuntimeError):
    """The machine lacks something: a package, a compiler, a GPU. The message says how to get it."""


def _shown(value: object) -> str:
    """Return a value as a message quotes it: on one line, and cut short."""
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to print the longest.
        return f"a number of {value.bit_length()} bits"
    text = re.sub(r"\s*\n\s*", " ", repr(value))
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def _nearest(name: object, known: Iterable[str]) -> str:
    names, text = {each.lower(): each for each in known}, str(name)[:_LONGEST_SHOWN].lower()
    within = sorted((each for each in names if len(each) > 3 and each in text), key=len)[-1:]
    return "".join(f" Did you mean {names[guess]!r}?" for guess in get_close_matches(text, names, n=1) or within)


def _unknown(kind: str, name: object, known: Iterable[str]) -> InvalidArgument:
    """Return the error for a name that is not in `known`, with the nearest one that is."""
    names = list(known)
    listed = ", ".join(each if each.isprintable() else repr(each) for each in names)
    return InvalidArgument(f"unknown {kind} {_shown(name)}.{_nearest(name, names)} Choose from: {listed}")


def _squeezed(name: str) -> str:
    """Return a name without its letter case and whatever parts its words."""
    return re.sub(r"[\s._-]", "", name.lower())


def _one_of(kind: str, name: object, known: Collection[str]) -> str:
    """Return the name in `known` that `name` spells."""
    if isinstance(name, str):
        if name in known:
            return name
        for each in known:
            if _squeezed(each) == _squeezed(name):
                return each
    raise _unknown(kind, name, known)


def _integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return one of Python's, NumPy's or TVM's integers as an int, if it is within the bounds."""
    try:
        number = None if isinstance(value, bool) else value.__index__()
    except (AttributeError, TypeError):
        number = None
    if number is None or number < least or (most is not None and number > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InvalidArgument(f"{name} must be an integer {bounds}, got {_shown(value)}")
    return int(number)


def _flag(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise InvalidArgument(f"{name} must be True or False, got {_shown(value)}")
    return value


def _truth(name: str, value: Any) -> None:
    """Like `_flag`, but 0 and 1 are taken too."""
    if getattr(value, "ndim", 0) or value not in (True, False):
        _flag(name, value)


def _settle(row: object, **fields: Any) -> None:
    """Give the fields of a frozen dataclass their checked values."""
    vars(row).update(fields)
