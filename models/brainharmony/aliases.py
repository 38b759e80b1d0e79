"""Type aliases that every part of the package uses."""

import os
from typing import Any

Source = str | os.PathLike[str]
Variables = dict[str, Any]
