"""The dtypes of weights that are dequantized or merged."""

from typing import Any

import numpy as np

DENSE_DTYPES = ("bfloat16", "float16", "float32", "float64")


def without_torch(dtype: Any) -> Any:
    """One of PyTorch's dtypes as its name, and anything else as it is."""
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype


def checked_dequantize(value: Any) -> bool | str:
    """The option as False, True or the name of a dtype."""
    if value is None or isinstance(value, bool):
        return bool(value)
    value = without_torch(value)
    try:
        name = value if isinstance(value, str) else np.dtype(value).name
    except TypeError:
        name = ""
    if name not in DENSE_DTYPES:
        raise TypeError(f"dequantize= is True, or one of the dtypes {', '.join(DENSE_DTYPES)}; not {value!r}")
    return name


def held_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of the values until the final cast. The libraries that own the formats compute in float32 too."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
