"""Which tensor of the base each of an adapter's keys stands for.

An adapter has the names of the model that it was trained on, and those may differ from the names in the base's file:

    the adapter's key                    the file's name                    the difference
    transformer.h.0.attn.c_attn.weight   h.0.attn.c_attn.weight             one prefix, for the whole adapter
    model.language_model.norm.weight     language_model.model.norm.weight   transformers renames it on loading
    classifier.weight                    (none)                             the adapter adds a head

`base_names` tries each of these, and refuses an adapter that fits in no way or in several.
"""

from collections.abc import Collection, Iterable, Mapping

from fluximport.checkpoint.adapters.adapter import Adapter
from fluximport.checkpoint.adapters.kohya import one_model_advice
from fluximport.checkpoint.adapters.loaded_names import LoadedName
from fluximport.checkpoint.adapters.tied_layers import is_output_layer
from fluximport.formats.reading import Refusal
from fluximport.text import listing

_OTHER_MODEL = (
    "Is it an adapter of this model? Open the base with its config.json. If transformers cuts or ties these layers "
    "on loading, pass the loaded model's state_dict() as the source."
)


def base_names(
    adapter: Adapter, stored: list[str], selected: Collection[str], renamings: list[Mapping[str, LoadedName]]
) -> dict[str, str]:
    """For each of the adapter's keys, the name of the tensor that it changes or adds.

    Args:
        stored: The names in the base's file.
        selected: Those of them that `select=` keeps.
        renamings: For each way in which a release of transformers renames tensors on loading, the new name of each
            stored tensor. The newest comes first.
    """
    names = _match_under_best_renaming(adapter, stored, selected, renamings)
    _refuse_rearranged_weights(adapter, names, renamings[0])
    unmatched = [key for key in adapter.labels() if key not in names]
    for key in unmatched:
        if (head := _head_for(adapter, key, stored)) is not None:
            names[key] = head
    _require_one_tensor_each(adapter, names, stored)
    return names


def _match_under_best_renaming(
    adapter: Adapter, stored: list[str], selected: Collection[str], renamings: list[Mapping[str, LoadedName]]
) -> dict[str, str]:
    """Match the keys with the file's own names, and with each renaming of them. The match with most keys is taken."""
    matches = [_match(adapter, stored, selected)]
    for renaming in renamings:
        matches.append(_match_renamed(adapter, renaming, selected))
    best = max(matches, key=len)
    for other in matches:
        if len(other) < len(best):
            continue
        for key, name in best.items():
            if other.get(key, name) != name:
                raise Refusal(f"{key} could be {name} or {other[key]}, as transformers renames them. {_OTHER_MODEL}")
    return best


def _match_renamed(adapter: Adapter, renaming: Mapping[str, LoadedName], selected: Collection[str]) -> dict[str, str]:
    """Match the keys with the loaded model's names. The result has the stored names."""
    loaded_as = {name: new.name for name, new in renaming.items() if not new.is_converted and new.expert is None}
    stored_as = {new: name for name, new in loaded_as.items()}
    is_reversible = len(stored_as) == len(loaded_as)
    changes_a_name = any(name != new for name, new in loaded_as.items())
    if not is_reversible or not changes_a_name:
        return {}
    found = _match(adapter, list(stored_as), {loaded_as[name] for name in selected if name in loaded_as})
    return {key: stored_as[new] for key, new in found.items()}


def _match(adapter: Adapter, names: Collection[str], selected: Collection[str]) -> dict[str, str]:
    """The name for each key that has one. The two may differ by one prefix, the same for the whole adapter."""
    by_spelling: dict[str, list[str]] = {}
    for name in names:
        by_spelling.setdefault(adapter.spell(name), []).append(name)

    found = _match_with_prefix(adapter, by_spelling)
    unmatched = [key for key in adapter.labels() if key not in found]
    if unmatched:
        by_prefix = {}
        for prefix in adapter.extra_prefixes(unmatched[0]):
            by_prefix[prefix] = _match_with_prefix(adapter, by_spelling, dropped=prefix)
        for prefix in _prefixes_in_base(adapter, unmatched[0], names):
            by_prefix[prefix] = _match_with_prefix(adapter, by_spelling, added=prefix)
        if any(len(match) > len(found) for match in by_prefix.values()):
            found = _choose_prefix(by_prefix, selected)

    for key, candidates in found.items():
        if len(candidates) > 1:
            raise Refusal(f"{key} could mean any of {listing(candidates)}")
    return {key: candidates[0] for key, candidates in found.items()}


def _match_with_prefix(
    adapter: Adapter, by_spelling: Mapping[str, list[str]], *, dropped: str = "", added: str = ""
) -> dict[str, list[str]]:
    """The names that each key may mean once it has lost or gained a prefix. Keys that mean none are left out."""
    found = {}
    for key in adapter.labels():
        spelling = added + key.removeprefix(dropped)
        if spelling not in by_spelling and key in adapter.replacements:
            # A head lies outside the prefix, and has the same name on both sides.
            spelling = key
        if spelling in by_spelling:
            found[key] = by_spelling[spelling]
    return found


def _prefixes_in_base(adapter: Adapter, key: str, names: Iterable[str]) -> list[str]:
    """The base's modules that have a tensor called `key`, and that could be a whole model, as a block cannot."""
    prefixes = []
    for name in names:
        if adapter.spell(name).endswith(key):
            prefix = name[: -len(key)]
            if prefix.endswith(".") and not prefix.split(".")[-2].isdigit():
                prefixes.append(adapter.spell(prefix))
    return list(dict.fromkeys(prefixes))


def _choose_prefix(by_prefix: Mapping[str, dict[str, list[str]]], selected: Collection[str]) -> dict[str, list[str]]:
    """The match with most keys. Where several have as many, it is the one that leads to selected tensors."""
    most = max(len(match) for match in by_prefix.values())
    best = [prefix for prefix, match in by_prefix.items() if len(match) == most]
    if len(best) == 1:
        return by_prefix[best[0]]
    wanted = [prefix for prefix in best if any(names[0] in selected for names in by_prefix[prefix].values())]
    if len(wanted) != 1:
        raise Refusal(f"it fits the base under each of {listing(best)} Choose one with select=.")
    return by_prefix[wanted[0]]


def _refuse_rearranged_weights(adapter: Adapter, names: Mapping[str, str], renaming: Mapping[str, LoadedName]) -> None:
    """Refuse an update to a weight that keeps its name on loading, but not the order of its values."""
    for key, name in names.items():
        if key in adapter.updates and renaming.get(name) == LoadedName(name, is_converted=True):
            raise Refusal(f"transformers rearranges {name} on loading, so its update may not fit. {_OTHER_MODEL}")


def _head_for(adapter: Adapter, key: str, stored: list[str]) -> str | None:
    """The name for a key that matches no tensor, if that key is a head's."""
    if is_output_layer(key):
        # transformers renames some output layers on loading, so the adapter's name may not be the file's.
        output_layers = [name for name in stored if is_output_layer(name)]
        if len(output_layers) == 1:
            return output_layers[0]
    # A new head, or one that the base's file leaves out since it is tied, lies beside the model's blocks.
    is_in_a_block = any(segment.isdigit() for segment in key.split(".")[1:-2])
    if key not in adapter.replacements or is_in_a_block:
        return None
    if adapter.replacements[key].is_saved_module or is_output_layer(key):
        return key
    return None


def _require_one_tensor_each(adapter: Adapter, names: Mapping[str, str], stored: list[str]) -> None:
    """Refuse a key that has no tensor, and two keys that have the same one."""
    labels = adapter.labels()
    if unmatched := [label for key, label in labels.items() if key not in names]:
        advice = one_model_advice(unmatched[0]) if adapter.is_kohya else _OTHER_MODEL
        raise Refusal(
            f"the base has no tensor for {listing(unmatched, 4)}. "
            f"Its names are like {listing(sorted(stored), 2)}. {advice}"
        )
    key_of: dict[str, str] = {}
    for key, name in names.items():
        if name in key_of:
            raise Refusal(f"{labels[key_of[name]]} and {labels[key]} both stand for {name}")
        key_of[name] = key
