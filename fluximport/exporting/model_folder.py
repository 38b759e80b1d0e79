"""Writing a folder that transformers, diffusers or PEFT loads."""

import json
import re
from collections.abc import Collection, Mapping

from fluximport.checkpoint import Checkpoint, choices_of, open_checkpoint, opened_of
from fluximport.checkpoint.adapters.peft import ADAPTER_CONFIG, PEFT_ROOT
from fluximport.checkpoint.other_models import first_differing_tensor
from fluximport.checkpoint.quantized.config import QUANTIZATION_KEYS
from fluximport.errors import warn
from fluximport.exporting import foreign_files
from fluximport.exporting.companions import CONFIG, output_companions, template_companions, without_quantization
from fluximport.exporting.config import Config, ExportedWeights, agreeing_config, are_dense, differing_keys
from fluximport.exporting.replacing import check_in_place, files_behind
from fluximport.formats.earlier_weights import INDEX_SUFFIX, earlier_weights, weight_files
from fluximport.formats.folders import is_usual_name
from fluximport.formats.larger_model import dropped_prefix, sizes_of
from fluximport.formats.reading import Refusal, parse_json
from fluximport.formats.shards import SHARD_NUMBER
from fluximport.storage.folder import Folder
from fluximport.storage.output import Output
from fluximport.text import listing, printable

ADAPTER = "adapter_model"
_TRANSFORMERS = "model"
_DIFFUSERS = "diffusion_pytorch_model"
_OPEN_CLIP = "open_clip_model"
STEMS = (_TRANSFORMERS, _DIFFUSERS, _OPEN_CLIP, ADAPTER)
_FACTOR = re.compile(r"(^|[._])lora[._]", re.IGNORECASE)
_FOR_A_WHOLE_MODEL = (
    "For a whole model that from_pretrained loads, pass that prefix as strip_prefix= and fx.skip the rest."
)


class ModelFolder:
    """What goes into a folder along with the tensors.

    Attributes:
        stem: the name of the weights, without its ending.
    """

    def __init__(self, output: Output, template: Checkpoint, weights: ExportedWeights, changes: Config) -> None:
        self._output, self._template, self._weights, self._changes = output, template, weights, changes
        source = model_folder(template)
        self._selected_from: Folder | None = None
        if any(select for select, _ in choices_of(template).narrowings):
            self._selected_from, source = source, None
            warn(f"{output.name} gets only the selected tensors, without their prefix. {_FOR_A_WHOLE_MODEL}")
        self._template_files = template_companions(source, output) if source else {}
        self._digest = foreign_files.digest_of(self._template_files)
        self.stem = _stem(output, template, weights.tensors, self._template_files)

    def metadata(self) -> dict[str, str]:
        """What the new weights' headers say about the folder."""
        if (kept := self._check_in_place()) is not None:
            return kept
        if self._template_files:
            return {foreign_files.DIGEST_KEY: self._digest}
        # The files that an earlier export copied stay, and so does its record of them.
        with earlier_weights(self._output, self.stem) as earlier:
            return {key: text for key, text in earlier.metadata.items() if key == foreign_files.DIGEST_KEY}

    def small_files(self) -> dict[str, bytes]:
        """The files to write, given what the folder holds now. A folder that would load wrongly is refused."""
        _check_loads(self._output, self.stem)
        self._check_in_place()
        own_files = output_companions(self._output)
        config_name = ADAPTER_CONFIG if self.stem == ADAPTER else CONFIG
        # `own` is the config that the output holds already, and `original` is the template's.
        own, original = _parsed_config(own_files, config_name), _parsed_config(self._template_files, config_name)
        if config_name == CONFIG and original is None:
            self._refuse_part_under_whole_config(own)
        are_foreign = self._check_own_files(own_files, own, original)

        is_dense = are_dense(self._weights, self._changes, original or own or {}, self._template_files)
        files = self._files_to_copy(own_files, is_dense)
        if own is None and config_name in own_files:
            if original is not None or self._changes:
                raise self._output.error(
                    f"its {config_name} is not a JSON object. Remove it, or choose another folder."
                )
            # No library reads it, so it cannot contradict the weights.
            return files
        if original is None and config_name in files:
            raise self._output.error(f"the template's {config_name} is not a JSON object. Mend it, or remove it.")

        config = self._new_config(own, original, is_dense, are_foreign)
        without_change = original if own is None else own
        if config != (without_change or {}):
            files[config_name] = config_bytes(config)
        return files

    def _files_to_copy(self, own_files: Collection[str], is_dense: bool) -> dict[str, bytes]:
        """The template's files that the output lacks, and that hold for the new weights."""
        files = without_quantization(self._template_files) if is_dense else self._template_files
        other_config = CONFIG if self.stem == ADAPTER else ADAPTER_CONFIG
        return {name: data for name, data in files.items() if name != other_config and name not in own_files}

    def _new_config(self, own: Config | None, original: Config | None, is_dense: bool, are_foreign: bool) -> Config:
        """The config for the new weights. `are_foreign` says that the output's own came with other weights."""
        if self.stem == ADAPTER:
            # The ranks and scales belong to the factors, so here the template's come first.
            return (original or own or {}) | self._changes
        config = agreeing_config(own, original, self._weights, self._changes, is_dense=is_dense)
        if are_foreign and original is not None:
            in_empty_folder = agreeing_config(None, original, self._weights, self._changes, is_dense=is_dense)
            if keys := differing_keys(config, in_empty_folder):
                raise foreign_files.foreign_files_error(self._output, f"{CONFIG} ({listing(keys)})")
        return config

    def _refuse_part_under_whole_config(self, own: Config | None) -> None:
        if own and self._describes_the_whole(own):
            raise self._output.error(
                f"its {CONFIG} describes a whole model, and these tensors are a part of it, without their prefix. "
                f"{_FOR_A_WHOLE_MODEL} For the part alone, choose another folder."
            )

    def _check_in_place(self) -> dict[str, str] | None:
        """If the folder's weights are the template: raise unless all is written back, and give their metadata."""
        names = weight_files(self._output, self.stem)
        read = files_behind(self._template)
        if not any((self._output / name).is_among(read) for name in names):
            return None
        entries = [name for name in names if name.startswith(f"{self.stem}.")]
        kept: dict[str, str] = {}
        for name in entries or names:
            kept |= check_in_place(self._output, self._output / name, self._weights.tensors)
        return kept

    def _describes_the_whole(self, own: Config) -> bool:
        """Whether the output's config is that of the model from which the new tensors were selected.

        transformers would load such a folder, and give random values to every weight that it does not find.
        """
        if self._selected_from is not None:
            whole = _parsed_config(template_companions(self._selected_from, self._output), CONFIG)
            if whole is not None and not differing_keys(own, whole):
                return True
        with earlier_weights(self._output, self.stem) as earlier:
            return dropped_prefix(earlier.tree, sizes_of(self._weights.tensors)) is not None

    def _check_own_files(self, own_files: Mapping[str, bytes], own: Config | None, original: Config | None) -> bool:
        """Raise if the output's files may be another model's. The result is whether they came with other weights."""
        output = self._output
        if not _has_weights(output.files(), self.stem):
            foreign_files.check_vocabulary(output, own_files, self._template_files)
            return False
        with earlier_weights(output, self.stem) as earlier:
            if earlier.metadata.get(foreign_files.DIGEST_KEY) == self._digest:
                return False
            if self._template_files:
                foreign_files.check_same_files(output, own_files, self._template_files)
            # Codes have other shapes than the weights that they stand for.
            is_comparable = own and earlier.tree and not any(own.get(key) for key in QUANTIZATION_KEYS)
            if is_comparable and original is None and not self._changes:
                foreign_files.check_same_architecture(output, earlier.tree, self._weights)
        return True


def check_file_among_weights(file: Output) -> None:
    """A file that has the name of a model's weights is loaded with its folder, so that must not override it."""
    name = file.location.rpartition("/")[2]
    shard = SHARD_NUMBER.search(name)
    if shard and int(shard["count"]) > 1 and name in file.parent.files():
        raise file.error("it is one shard of a model, whose other shards would stay as they are. Name the folder.")
    for stem in (_TRANSFORMERS, _DIFFUSERS):
        if _has_weights([name], stem):
            members = file.parent.files()
            _check_no_adapter(file, members)
            if name + INDEX_SUFFIX in members:
                raise file.error("its folder has shards under this name. Name the folder to replace them.")
            if is_usual_name(name) and file.suffix == ".bin" and (preferred := weight_files(file.parent, stem)):
                raise file.error(
                    f"its folder has {preferred[0]}, which from_pretrained would load in place of the new weights. "
                    "Name the folder to replace that, or choose another path."
                )


def check_adapter_is_beside_its_base(folder: Output, base: Checkpoint) -> None:
    """transformers applies an adapter to the weights in its folder. On a merged model it would count twice."""
    if not _has_weights(folder.files(), _TRANSFORMERS):
        return
    with open_checkpoint(folder.location, adapter=False, storage_options=folder.storage_options) as beside:
        differing = first_differing_tensor(beside, base)
    if differing is not None:
        raise folder.error(
            f"it holds a model that differs from the adapter's base in {printable(differing)}, and the adapter would "
            "be applied on top of that. Choose another folder."
        )


def _parsed_config(files: Mapping[str, bytes], name: str) -> Config | None:
    """None if the file is absent, or holds no JSON object."""
    try:
        config = parse_json(files.get(name, b""), name)
    except (Refusal, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def config_bytes(config: Config) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def model_folder(template: Checkpoint) -> Folder | None:
    """The template's folder, if that is what was named. A single file may lie among another model's."""
    opened = opened_of(template)
    is_index = opened.file is not None and opened.file.name.endswith(".index.json")
    return opened.folder if opened.is_folder or is_index else None


def _has_weights(members: Collection[str], stem: str) -> bool:
    """In any format or variant, as `diffusion_pytorch_model.fp16.bin` is."""
    pattern = rf"(pytorch_)?{stem}(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.(safetensors|bin)"
    return any(re.fullmatch(pattern, member) for member in members)


def _stem(output: Output, template: Checkpoint, names: Collection[str], files: Mapping[str, bytes]) -> str:
    entry = [re.split(r"[/\\]", file.name)[-1]] if (file := opened_of(template).file) else []
    members = output.files()
    is_beside_a_config = CONFIG in members or ADAPTER_CONFIG in members
    if _has_weights(entry, ADAPTER) or _is_peft(names) or (is_beside_a_config and all(map(_FACTOR.search, names))):
        return ADAPTER
    config = (output / CONFIG).read_bytes() if CONFIG in members else files.get(CONFIG, b"")
    if _has_weights(members, _DIFFUSERS) or b'"_diffusers_version"' in config:
        return _DIFFUSERS
    is_folder = model_folder(template) is not None
    for stem in (_DIFFUSERS, _OPEN_CLIP):
        if _has_weights(entry, stem) and (is_folder or _has_weights(members, stem)):
            return stem
    return _TRANSFORMERS


def _is_peft(names: Collection[str]) -> bool:
    """Whether PEFT named these, and they are not the state dict of a whole model, in which each layer has its base."""
    adapted = {name[: found.start()] for name in names if (found := _FACTOR.search(name))}
    bases = {name.partition(".base_layer.")[0] for name in names if ".base_layer." in name}
    return all(name.startswith(PEFT_ROOT) for name in names) and not (bases and adapted <= bases)


def _check_loads(output: Output, stem: str) -> None:
    """The new weights must be the ones that the folder's library loads."""
    members = output.files()
    if "model_index.json" in members and stem != ADAPTER:
        raise output.error("it is a diffusers pipeline. Name the folder of one of its models, such as unet.")
    if stem != ADAPTER:
        _check_no_adapter(output, members)
    if stem == _DIFFUSERS and (others := weight_files(output, _TRANSFORMERS)):
        raise output.error(
            f"it also holds {others[0]}, which fluximport would read in place of the new weights. "
            "Remove it, or choose another folder."
        )


def _check_no_adapter(output: Output, members: Collection[str]) -> None:
    if ADAPTER_CONFIG in members:
        raise output.error(
            "the folder holds a PEFT adapter, which would stay in force on top of these whole weights. "
            "Choose another folder, or write an adapter with fx.export_adapter."
        )
