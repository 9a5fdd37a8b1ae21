"""Reading a list of shapes from CSV or JSON."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from carver._examples import Example
from carver._files import plain_key, read_text
from carver._json import Node, json_documents
from carver._planning import tables
from carver._planning.plan import MOST_SHAPES, VERSION, Entry, Workload
from carver.errors import CarverError, InvalidArgument
from carver.formats import _storage
from carver.problem import _LARGEST_EXTENT

_LARGEST_FILE = 16 << 20
_MOST_COLUMNS = 256
_HEADINGS = {
    "m": ("tokens", "num_tokens"),
    "n": ("out_features",),
    "k": ("in_features",),
    "a": ("a_dtype", "a_type", "dtype_a", "dtype", "in_dtype", "input_dtype", "activation_dtype", "activations"),
    "b": ("b_dtype", "b_type", "dtype_b", "w_dtype", "weight_dtype", "weight_type", "weights", "format"),
    "group": ("group_size",),
    "batch": ("batch_count",),
    "experts": ("num_experts",),
    "count": (),
    "name": ("layer", "label"),
}
_KEYS = {name.replace("_", ""): key for key, others in _HEADINGS.items() for name in (key, *others)}
_ABSENT = ("", "-", "na", "n/a", "none", "null", "nan")
_CONTROLS = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f-\x9f]")
_GROUPED = re.compile(r"([1-9]\d{0,2}(?P<mark>[,.'\u2019_\s])\d{3}(?:(?P=mark)\d{3})*)((?!(?P=mark))[.,]0+)?")
_DECIMAL = re.compile(r"\+?\d{1,20}([.,]\d{1,20})?([eE][+-]?\d{1,2})?")


class Defaults(NamedTuple):
    """What the command line gives for the columns that a file lacks."""

    tokens: Sequence[int | None] = ()
    a: str | None = None
    b: str | None = None
    group: int | None = None
    batch: int = 1
    experts: int = 0


class _Row(NamedTuple):
    cells: Mapping[str, Any]
    origin: Node | int  # its value in JSON, or its line in CSV
    decimal_point: bool  # The file is of a kind where a point is decimal, and a comma marks thousands.


def read(path: Path, defaults: Defaults) -> Workload:
    text, notes = read_text(path, _LARGEST_FILE, "a file of shapes"), list[str]()
    is_json = re.match(r'\s*(\{|\[\s*[\[\]{"\d])', text) or path.suffix.lower() in (".json", ".jsonl")
    rows = list(islice((_json_rows if is_json else _csv_rows)(path, text, notes), MOST_SHAPES + 1))
    if not rows:
        raise InvalidArgument(f"{path} has no shapes")
    open_rows = sum(_is_absent(row.cells.get("m")) for row in rows)
    if len(rows) + open_rows * max(0, len(defaults.tokens) - 1) > MOST_SHAPES:
        raise _too_many(path)
    if defaults.tokens and not open_rows:
        notes.append("--m is not used, since every shape has its own")
    entries: list[Entry] = []
    for row in rows:
        try:
            entries += _entries(row, defaults)
        except CarverError as error:
            place = row.origin.place if isinstance(row.origin, Node) else f"{path}, line {row.origin}"
            raise type(error)(f"{place}: {error}") from None
    return Workload(entries, list(dict.fromkeys(notes)))


def _too_many(path: Path) -> InvalidArgument:
    return InvalidArgument(f"{path} gives more than the {MOST_SHAPES} shapes that a plan may have; split it")


def _entries(row: _Row, defaults: Defaults) -> Iterator[Entry]:
    cells = {key: value for key, value in row.cells.items() if not _is_absent(value)}

    def number(key: str, default: Any = None, least: int = 1) -> Any:
        return _integer(key, cells[key], row.decimal_point, least) if key in cells else default

    if missing := [key for key in "nk" if key not in cells]:
        raise InvalidArgument(f"the shape has no {' and no '.join(missing)}")
    if "m" not in cells and not defaults.tokens:
        raise InvalidArgument("the shape has no m; fill it in, or pass --m")
    if str(cells.get("b")).strip().isdecimal():
        raise InvalidArgument(f"b is the type of the weights, got {cells['b']}; call a batch's column batch")
    a = str(cells.get("a", defaults.a or "float16"))
    b = str(cells.get("b", defaults.b or a))
    whole_row = re.fullmatch(r"-1([.,]0+)?|(per.)?channel", str(cells.get("group")).strip().lower())
    group = -1 if whole_row else number("group", least=0) or None
    example = partial(
        Example,
        n=number("n"),
        k=number("k"),
        a=a,
        b=str(_storage(b, group, default=defaults.group)),
        batch=number("batch", defaults.batch),
        experts=number("experts", defaults.experts, least=0),
    )
    is_symbolic = str(cells.get("m")).strip().lower() == "any"
    for m in defaults.tokens if "m" not in cells else [None if is_symbolic else number("m")]:
        yield Entry(example=example(m=m), name=_name(cells.get("name", "")), count=number("count", 1))


def _name(value: Any) -> str:
    """Return a name on one line, with nothing that a terminal would obey."""
    return " ".join(_CONTROLS.sub("", unicodedata.normalize("NFC", str(value))).split())


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _ABSENT)


def _integer(key: str, value: Any, decimal_point: bool, least: int) -> int:
    """Read a whole number as spreadsheets write it. A mark before three digits is no decimal one, unless they are 0."""
    text = str(value).strip().removeprefix("'")
    if grouped := _GROUPED.fullmatch(text):
        mark, is_single = grouped["mark"], len(grouped[1]) <= 7 and not grouped[3]
        if is_single and mark in ".," and not decimal_point and text.endswith("000"):
            raise InvalidArgument(f"{key} is {text}, which may be {text[:-4]} or {text[:-4]}000; write it with no mark")
        if not (is_single and mark == "." and decimal_point):
            text = grouped[1].replace(mark, "")
    number = Decimal(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None
    if number is None or not least <= number <= _LARGEST_EXTENT or number % 1:
        raise InvalidArgument(f"{key} must be an integer from {least} to {_LARGEST_EXTENT}, got {str(value)[:40]!r}")
    if int(number.as_tuple().exponent) > 0:
        raise InvalidArgument(f"{key} is {text}, which may have been rounded; write all its digits")
    return int(number)


@lru_cache(maxsize=1024)
def _key(heading: str) -> str | None:
    """Return what a heading stands for. A remark in brackets, as in "M (tokens)", is no part of it."""
    return _KEYS.get(plain_key(re.sub(r"(?<=\w)\s*[(\[].*", "", heading[:200])).replace("_", ""))


@lru_cache(maxsize=1024)
def _resembled(heading: str) -> list[str]:
    """Return what a heading may stand for if it is misspelt, the likeliest first."""
    names = [name for name in _KEYS if len(name) > 3]
    return [_KEYS[name] for name in get_close_matches(plain_key(heading[:200]).replace("_", ""), names, cutoff=0.85)]


def _keys(headings: Sequence[str], notes: list[str]) -> list[str | None]:
    if sum(bool(heading.strip()) for heading in headings) > _MOST_COLUMNS:
        raise InvalidArgument(f"there are more than the {_MOST_COLUMNS} columns that a file may have; drop the unused")
    keys = list(map(_key, headings))
    for index, (heading, key) in enumerate(zip(headings, keys, strict=True)):
        if key and keys.index(key) != index:
            first = headings[keys.index(key)]
            if (first, heading) != ("tokens", "m"):  # A plan has both.
                raise InvalidArgument(f"{first.strip()!r} and {heading.strip()!r} both give {key}; keep one")
        elif not key and heading.strip() and heading not in ("hints", "error"):
            if near := next((near for near in _resembled(heading) if near not in keys), None):
                raise InvalidArgument(f"{heading.strip()!r} is not a known column. Did you mean {near!r}?")
            notes.append(f"the column {heading.strip()!r} is not used")
    return keys


def _json_rows(path: Path, text: str, notes: list[str]) -> Iterator[_Row]:
    known: dict[tuple[str, ...], list[str | None]] = {}
    if len(documents := list(islice(json_documents(path, text), MOST_SHAPES + 1))) > MOST_SHAPES:
        raise _too_many(path)
    for node, name in (pair for document in documents for pair in _json_shapes(path, document)):
        if isinstance(node.value, list) and len(node.value) == 3:
            notes.append("a list of three numbers is read as m, n, k")
            cells = dict(zip("mnk", node.value, strict=True))
        elif isinstance(node.value, dict):
            if (headings := tuple(node.value)) not in known:
                try:
                    known[headings] = _keys(headings, notes)
                except InvalidArgument as error:
                    raise node.error(str(error)) from None
            members = {key: member for key, member in zip(known[headings], node.members(), strict=True) if key}
            cells = {key: member.value for key, member in members.items()}
            if isinstance(cells.get("n"), list | dict):
                yield from _json_columns(path, members)
                continue
            if "hints" in node.value and cells.get("m", 0) is None:
                cells["m"] = "any"
        else:
            raise node.unlike('a shape, such as {"m": 16, "n": 4096, "k": 4096}')
        yield _Row({"name": name} | cells, node, True)


def _json_shapes(path: Path, document: Node) -> Iterator[tuple[Node, str]]:
    """Yield each shape, with its key if an object names its shapes. Either may be an object's `shapes`."""
    if isinstance(document.value, dict) and "shapes" in document:
        if document["version"].value not in (None, VERSION):
            raise document["version"].unlike(f"{VERSION} for this carver")
        document = document["shapes"]
    value = document.value
    if isinstance(value, list | dict) and len(value) > MOST_SHAPES:
        raise _too_many(path)
    if not isinstance(value, dict):
        is_one = document.expect(list, "a list of shapes") and isinstance(value[0], int)
        yield from ((node, "") for node in ([document] if is_one else document.elements()))
    elif {"n", "k"} & set(map(_key, value)):
        yield document, ""
    elif "model_type" in document:
        raise document.error("this is a model's config; give it to --model")
    elif all(isinstance(inner, list | dict) for inner in value.values()):
        yield from ((node, str(node.key)) for node in document.members())
    else:
        yield document, ""


def _json_columns(path: Path, columns: Mapping[str, Node]) -> Iterator[_Row]:
    """Yield the rows of a table that is saved by columns, as pandas saves one: as lists, or by the rows' labels."""

    def by_label(column: Node) -> dict[str | int, Any]:
        return dict(enumerate(column.value) if isinstance(column.value, list) else column.value)

    if len((first := columns["n"]).value) > MOST_SHAPES:
        raise _too_many(path)
    cells = {key: by_label(column) for key, column in columns.items() if isinstance(column.value, list | dict)}
    for key, column in columns.items():
        if key not in cells or cells[key].keys() != cells["n"].keys():
            raise column.error(f"{first.key} is a column of {len(cells['n'])} rows, and {column.key} has other rows")
    for node in first.elements() if isinstance(first.value, list) else first.members():
        yield _Row({key: column[node.key] for key, column in cells.items()}, node, True)


def _csv_rows(path: Path, text: str, notes: list[str]) -> Iterator[_Row]:
    if text.count("\n") > 3 * MOST_SHAPES:
        raise InvalidArgument(f"{path} has more than the {3 * MOST_SHAPES} lines that a CSV file may have; split it")
    header = tables.find_header(path, text, lambda cells: {"n", "k"} <= set(map(_key, cells)), notes)
    try:
        keys = _keys(header.headings, notes)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}, line {header.line}: {error}") from None
    for line, cells in tables.rows(path, text, header, notes):
        yield _Row({key: cell for key, cell in zip(keys, cells, strict=False) if key}, line, header.separator == ",")
