"""JSON as people write it: keys in any spelling, and errors that name the line."""

import json
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from carver.errors import InvalidArgument

_GAP = re.compile(r"[\s,:]*")
_SPACE = re.compile(r"\s*")
# What people and other programs write that JSON forbids, by the text where the parser stops.
_NOT_JSON = {
    r"//|/\*|#": "JSON has no comments",
    "`": "remove the Markdown fence around it",
    "['\u2018\u2019\u201c\u201d]": 'JSON has only plain double quotes (")',
    r"(True|False|None)\b": "write true, false and null",
    "<": "it is HTML; download the raw file",
    "version https://git-lfs": "it is a Git LFS pointer; run git lfs pull",
}


@lru_cache(maxsize=1024)
def _folded(key: str) -> str:
    """Return a key without its letter case and what parts its words. A leading underscore makes another key."""
    return re.sub(r"(?<=[^\W_])[\s_-]+", "", key.strip().lower())


class _Object(dict[str, Any]):
    """A JSON object that remembers which keys had two different values."""

    repeated: tuple[str, ...] = ()

    @classmethod
    def of(cls, pairs: list[tuple[str, Any]]) -> "_Object":
        record = cls(pairs)
        if len(record) < len(pairs):
            record.repeated = tuple(key for key, value in pairs if record[key] != value)
        return record

    @cached_property
    def spellings(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key in self:
            found.setdefault(_folded(key), []).append(key)
        return found


_DECODER = json.JSONDecoder(object_pairs_hook=_Object.of)


class Node:
    """A value in a JSON file. Its line is looked for only when there is an error to report."""

    def __init__(self, value: Any, parent: "Node | tuple[Path, str, int]", key: str | int = "") -> None:
        """The `parent` of a whole document is its file, that file's text, and where in it the document starts."""
        self.value, self.key, self._parent = value, key, parent

    def __getitem__(self, key: str) -> "Node":
        """Return a member of an object, in any letter case. One that is absent has the value None."""
        first, *others = map(self._member, self._spellings(key) or [key])
        if other := next((other for other in others if other.value != first.value), None):
            raise other.error(f"{first.key} and {other.key} have different values; keep one")
        return first

    def __contains__(self, key: str) -> bool:
        return bool(self._spellings(key))

    def _spellings(self, key: str) -> list[str]:
        record = self.expect(dict, "an object")
        return record.spellings.get(_folded(key), []) if record else []

    def _member(self, key: str) -> "Node":
        record = self.value or _Object()
        child = Node(record.get(key), self, key)
        if key in record.repeated:
            raise child.error(f"{key} is given twice, with different values")
        return child

    def members(self) -> Iterator["Node"]:
        return (self._member(key) for key in self.expect(dict, "an object") or ())

    def elements(self) -> Iterator["Node"]:
        return (Node(value, self, i) for i, value in enumerate(self.expect(list, "a list") or ()))

    def expect(self, kind: type, description: str) -> Any:
        """Return the value, which must be None or of this kind."""
        if self.value is not None and not isinstance(self.value, kind):
            raise self.unlike(description)
        return self.value

    def unlike(self, description: str) -> InvalidArgument:
        name = self.key if isinstance(self.key, str) and self.key else "this"
        return self.error(f"{name} must be {description}, got {json.dumps(self.value)[:60]}")

    def error(self, message: str) -> InvalidArgument:
        return InvalidArgument(f"{self.place}: {message}")

    @property
    def place(self) -> str:
        path, text, start = self._locate()
        return f"{path}, line {text.count(chr(10), 0, start) + 1}"

    def _locate(self) -> tuple[Path, str, int]:
        if not isinstance(self._parent, Node):
            return self._parent
        path, text, found = self._parent._locate()
        if not self._parent.value:
            return path, text, found
        at, index = _skip(_GAP, text, found + 1), 0
        while text[at] not in "]}":
            key: str | int = index
            if isinstance(self.key, str):
                key, at = _DECODER.raw_decode(text, at)
                at = _skip(_GAP, text, at)
            found = at if key == self.key else found
            at, index = _skip(_GAP, text, _DECODER.raw_decode(text, at)[1]), index + 1
        return path, text, found


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def json_cause(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    if rest[:1] in ("]", "}") and error.doc[: error.pos].rstrip().endswith(","):
        return f"remove the comma before the {rest[0]}"
    causes = (cause for sign, cause in _NOT_JSON.items() if re.match(sign, rest))
    return next(causes, f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'its end'}")


def json_documents(path: Path, text: str) -> Iterator[Node]:
    """Yield the documents of a text: one for JSON, and one a line for JSON Lines."""
    start = _skip(_SPACE, text, 0)
    while start < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidArgument(f"{path}, line {error.lineno}: this is not valid JSON: {json_cause(error)}") from None
        except (ValueError, RecursionError):
            raise InvalidArgument(f"{path} has a number that is too long, or is nested too deeply") from None
        yield Node(value, (path, text, start))
        start = _skip(_SPACE, text, end)
