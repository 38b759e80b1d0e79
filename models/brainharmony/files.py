"""Writing safetensors files without ever leaving half of one."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

import fluximport as fx


def write_safetensors(path: Path, arrays: Mapping[str, Any], metadata: dict[str, str]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The library's own writer would make the file private, whatever the umask.
        partial.write_bytes(save({name: np.ascontiguousarray(array) for name, array in arrays.items()}, metadata))
        partial.replace(path)
    except OSError as error:
        raise fx.CheckpointError(f"{path}: cannot be written: {error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
