"""Archives that hold PyTorch files among others: NeMo's tar and Stable-Baselines3's zip."""

from collections.abc import Callable, Mapping
from typing import Any

from fluximport.formats import limits
from fluximport.formats.archive import Archive
from fluximport.formats.reading import BASELINES_VERSION, FileContents, Reading, Refusal
from fluximport.formats.streams import Window
from fluximport.tensors import Storage
from fluximport.text import listing

ReadMember = Callable[[Storage, Reading], FileContents]

_NEMO_WEIGHTS = "model_weights.ckpt"


def is_nemo(members: Mapping[str, Storage]) -> bool:
    return any(name.rpartition("/")[2] == _NEMO_WEIGHTS for name in members)


def read_nemo(file: Storage, members: Mapping[str, Storage], reading: Reading, read: ReadMember) -> FileContents:
    names = [name for name in members if name.rpartition("/")[2] == _NEMO_WEIGHTS]
    if _NEMO_WEIGHTS not in names and len(names) > 1:
        raise Refusal(f"it is a NeMo archive in several parts: {listing(names)}. Extract it first.")
    name = _NEMO_WEIGHTS if _NEMO_WEIGHTS in names else names[0]
    contents = read(_named(members[name], file, name), reading)
    contents.unread += [other for other in members if other != name] or ["a NeMo archive"]
    return contents


def is_baselines(archive: Archive) -> bool:
    return "policy.pth" in archive.members and not any(name.endswith("data.pkl") for name in archive.members)


def read_baselines(file: Storage, archive: Archive, reading: Reading, read: ReadMember) -> FileContents:
    """Each PyTorch file under its name, such as `policy` and `policy.optimizer`."""
    names = [name for name in archive.members if name.endswith(".pth") and "/" not in name]
    if len(names) > limits.BUNDLED_FILES:
        raise Refusal(f"its {len(names)} PyTorch files pass the limit of {limits.BUNDLED_FILES}")
    if sum(archive.members[name].compress_size for name in names) > file.size:
        raise Refusal("the members of the zip overlap")
    version = archive.read(BASELINES_VERSION) if BASELINES_VERSION in archive.members else b""
    tree: dict[str, Any] = {}
    for name in names:
        # A deflated member can only be read whole, so it is inflated once.
        tree[name.removesuffix(".pth")] = read(_named(archive.open(name).resolve(), file, name), reading).tree
    return FileContents(tree | {BASELINES_VERSION: version.decode(errors="replace")})


def _named(member: Storage, file: Storage, name: str) -> Storage:
    window = Window(member, 0, member.size)
    window.name = f"{file.name}: {name}"
    return window
