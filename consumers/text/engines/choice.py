"""Which engine this machine uses."""

import math
import os
import platform
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from russet.consumers.text.engines.protocol import Engine
from russet.consumers.text.memory import Machine
from russet.errors import UserError
from russet.weights.planes import WeightFormat

_MODULES = {"mlx": "mlx_lm", "torch": "torch"}


def engine_name() -> str:
    """RUSSET_ENGINE, else MLX on Apple silicon and torch elsewhere, else whichever is installed."""
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    wanted = os.environ.get("RUSSET_ENGINE", "").strip().lower()
    if wanted and wanted not in _MODULES:
        raise UserError(f"RUSSET_ENGINE={wanted} names no engine. Set it to mlx or torch.")
    candidates = [wanted] if wanted else ["mlx", "torch"] if apple else ["torch", "mlx"]
    for name in candidates:
        if find_spec(_MODULES[name]):
            return name
    raise UserError(f"The {candidates[0]} engine is not installed. Install russet with its `{candidates[0]}` extra.")


def machine_for(name: str) -> Machine:
    found: Machine = import_module(f"russet.consumers.text.engines.{name}_engine").machine()
    return found


def load_engine(
    name: str, folder: Path, vocabulary: int, form: WeightFormat, dtype: str | None = None, memory: float = math.inf
) -> Engine:
    """The model whose config is in `folder`, with its weights still to be written.

    `dtype` is `float32` or `bfloat16`; None takes the faster on this device. `memory` is the machine's.
    """
    if name == "mlx":
        from russet.consumers.text.engines.mlx_engine import MlxEngine

        return MlxEngine(folder, vocabulary, dtype, form)
    from russet.consumers.text.engines.torch_engine import TorchEngine

    return TorchEngine(folder, vocabulary, dtype, form, memory)
