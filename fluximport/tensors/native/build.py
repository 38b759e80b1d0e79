"""Compiling the kernel. The package's build runs this file, and so does `python fluximport/tensors/native/build.py`.

It imports only the standard library, since the build's environment has none of the package's dependencies.
"""

import os
import platform
import shlex
import subprocess
import sys
import zlib
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = [FOLDER / "kernel.c", FOLDER / "crc.c"]
VARIANTS = {"baseline": [], "avx2": ["-mavx2"]}


def library_name(variant: str) -> str:
    """It holds a checksum of the source, so that a library built from an older one is never loaded."""
    text = b"".join(source.read_bytes() for source in SOURCES)
    return f"kernel-{variant}-{zlib.crc32(text):08x}.so"


def build(folder: Path = FOLDER) -> list[Path]:
    """Compile the libraries that `folder` lacks, with `CC` and `CFLAGS`, and return all that it then has."""
    wanted = ["baseline", "avx2"] if platform.machine().lower() in ("x86_64", "amd64") else ["baseline"]
    libraries = {variant: folder / library_name(variant) for variant in wanted}
    for stale in set(folder.glob("kernel-*.so")) - set(libraries.values()):
        stale.unlink()
    compiler, flags = shlex.split(os.environ.get("CC") or "cc"), shlex.split(os.environ.get("CFLAGS", ""))
    for variant, library in libraries.items():
        if not library.exists():
            command = [*compiler, *flags, "-std=gnu11", "-O3", "-fPIC", "-shared", *VARIANTS[variant]]
            try:
                subprocess.run([*command, *map(str, SOURCES), "-o", str(library)], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"fluximport's {variant} kernel was not built, so copies are slower: {error}", file=sys.stderr)
                break
    return [library for library in libraries.values() if library.exists()]


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
