"""The build hook that compiles the native kernel. Without a compiler, the wheel is pure Python."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import sys_tags

PACKAGE = "fluximport/tensors/native"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, PACKAGE, "build.py")))["build"]
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            build()
        elif libraries := build(Path(self._scratch.name)):
            build_data["force_include"] |= {str(library): f"{PACKAGE}/{library.name}" for library in libraries}
            # The libraries do not link to Python, so one wheel serves every version of it.
            platform = next(tag.platform for tag in sys_tags() if not tag.platform.startswith(("many", "musl")))
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
