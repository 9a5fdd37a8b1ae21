"""tilelang.carver's interface on carver's policy. Its old names stay in this package.

`carver.arch`, `carver.roller`, `carver.template` and `carver.utils` publish it, and hold nothing of their own.
"""

import sys
from types import ModuleType
from typing import Any

from carver.errors import InvalidArgument, _integer, _shown
from carver.problem import _LARGEST_EXTENT


def publish(module: ModuleType | str, *paths: str) -> None:
    """Let a module be imported by these paths too, as `os.path` is. tilelang spreads its names over more modules."""
    module = sys.modules[module] if isinstance(module, str) else module
    for path in paths:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module
        setattr(sys.modules[parent], name, module)


def extent(name: str, value: Any) -> int:
    if (size := _integer(name, value, 1)) > _LARGEST_EXTENT:
        raise InvalidArgument(f"{name} may be at most {_LARGEST_EXTENT}, got {_shown(size)}; split it into two axes")
    return size
