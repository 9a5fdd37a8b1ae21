"""Reading the text files that users bring, and writing ours."""

import json
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from carver.errors import InvalidArgument

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def expanded(path: Path) -> Path:
    """Return a path with its home folder. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(path))


def read_text(path: Path, largest: int, kind: str) -> str:
    """Return a file of at most `largest` bytes, in UTF-8, 16 or 32, with each line ending as a line feed."""
    if path.suffix.lower() in _WORKBOOKS:
        raise InvalidArgument(f"{path} is a workbook, and {kind} is text; export the sheet as CSV")
    try:
        with expanded(path).open("rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # a null character
        raise InvalidArgument(f"cannot read {str(path)!r}: {error}") from None
    if len(data) > largest:
        raise InvalidArgument(f"{path} is larger than the {largest} bytes that {kind} may have")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write(path: Path, data: bytes) -> None:
    """Write a file whole or not at all."""
    try:
        if (path := expanded(path)).exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_bytes(data)
            return
        with TemporaryDirectory(dir=path.resolve().parent) as folder:
            with (draft := Path(folder, "draft")).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Else a power cut could leave an empty file under the name.
            draft.replace(path.resolve())
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:  # a null character, or a loop of links
        raise InvalidArgument(f"cannot write {str(path)!r}: {error}") from None


def plain_key(text: str) -> str:
    """Return a key or a heading in lower case, with an underscore between its words."""
    return "_".join(re.findall(r"[^\W_]+", text.lower()))
