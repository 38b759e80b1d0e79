"""Writing safetensors files without ever leaving half of one."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

import fluximport as fx


def write_safetensors(path: Path, arrays: Mapping[str, Any], metadata: dict[str, str]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise fx.CheckpointError(f"{path}: cannot be written: {error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
