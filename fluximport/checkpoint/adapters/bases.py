"""Which tensor of the base each of an adapter's names stands for."""

from collections.abc import Collection

from fluximport.checkpoint.adapters.adapter import Adapter
from fluximport.formats.reading import Refusal
from fluximport.text import listing


def find_bases(adapter: Adapter, names: Collection[str], selected: Collection[str]) -> dict[str, str]:
    """The base's name for each key that has one.

    The two may differ by one prefix, which is the same for the whole adapter. Where several would do, that which
    leads to `selected` names is taken.
    """
    spelt: dict[str, list[str]] = {}
    for name in names:
        spelt.setdefault(adapter.spell(name), []).append(name)
    keys = list(dict.fromkeys([*adapter.updates, *adapter.replacements]))

    def resolve(dropped: str, added: str) -> dict[str, str]:
        tried = {key: added + key.removeprefix(dropped) for key in keys}
        # A head lies outside the prefix, and has the same name on both sides.
        tried |= {key: key for key, name in tried.items() if name not in spelt and key in adapter.replacements}
        return {key: name for key, name in tried.items() if name in spelt}

    best = resolve("", "")
    if lost := next((key for key in keys if key not in best), None):
        shifts = [(prefix, "") for prefix in adapter.extra_prefixes(lost)]
        shifts += [("", added) for added in _added_prefixes(adapter, lost, names)]
        options = {dropped + added: resolve(dropped, added) for dropped, added in shifts}
        if (most := max(map(len, options.values()), default=0)) > len(best):
            options = {prefix: option for prefix, option in options.items() if len(option) == most}
            chosen = [option for option in options.values() if any(spelt[n][0] in selected for n in option.values())]
            if len(options) > 1 and len(chosen) != 1:
                raise Refusal(f"it fits the base under each of {listing(list(options))} Choose one with select=.")
            best = (chosen or list(options.values()))[0]
    for key, name in best.items():
        if len(spelt[name]) > 1:
            raise Refusal(f"{key} could mean any of {listing(spelt[name])}")
    return {key: spelt[name][0] for key, name in best.items()}


def _added_prefixes(adapter: Adapter, key: str, names: Collection[str]) -> list[str]:
    """The modules of the base that have a tensor called `key`. One block of many is not a whole model."""
    prefixes = [name[: -len(key)] for name in names if adapter.spell(name).endswith(key)]
    whole = [prefix for prefix in prefixes if prefix.endswith(".") and not prefix.split(".")[-2].isdigit()]
    return list(dict.fromkeys(map(adapter.spell, whole)))
