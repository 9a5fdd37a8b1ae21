"""carver for Relax graphs: a whole pipeline, and its passes for a pipeline of your own."""

from carver._environment import require_tvm as _require_tvm

_require_tvm()

from carver.relax._fuse import FuseDequantize
from carver.relax._lift import LiftRepack
from carver.relax._pipeline import compile
from carver.relax._schedule import ScheduleMatmul
from carver.relax._torch import torch_converters
from carver.relax._upgrade import upgrade_params

__all__ = ["FuseDequantize", "LiftRepack", "ScheduleMatmul", "compile", "torch_converters", "upgrade_params"]
