"""Recording a PyTorch model, with hooks. Nothing here imports JAX."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from fluximport.errors import FluxImportError
from fluximport.formats.live import is_torch_module
from fluximport.parity.record.recorder import Recorder, arrays_in, epsilon_of, heads_of
from fluximport.parity.recording import RecordedModule, Sample, sampled
from fluximport.parity.trace import Trace, recording_of
from fluximport.patterns import prefixes
from fluximport.text import listing


def record_torch(module: Any, /, *args: Any, record_only: str | Sequence[str] | None = None, **kwargs: Any) -> Trace:
    """Call a PyTorch module once, and record what `verify_rules`, `discover_rules` and `compare_traces` need.

    The trace holds the input and the output of each submodule, which tensors each output was computed from, and how
    the model cut, joined and combined its weights. Of the weights themselves it holds only a few values each. JAX is
    not needed, so a trace can be recorded on one machine, saved, and used on another.

    The module computes in float32 at full precision, whatever its dtypes and its device, and no copy of it is made.
    It and its inputs are left as they were, batch statistics included. A warning says if it is in training mode.

    Args:
        module: A `torch.nn.Module`, and no TorchScript. It is called without gradients.
        *args: The module's positional arguments.
        record_only: Patterns, as in rules, for the subtrees to keep. This bounds memory. What `verify_rules` needs
            for a verdict is always kept, but `discover_rules` needs the whole model.
        **kwargs: The module's keyword arguments.

    Returns:
        A trace with each output under the name of its module.

    Examples:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()).eval()
        >>> trace = fx.record_torch(model, torch.ones(1, 3))
        >>> list(trace), trace["0"].shape
        (['0', '1', '<model>'], (1, 2))
    """
    if not is_torch_module(module):
        raise FluxImportError(f"record_torch takes a torch.nn.Module, not a {type(module).__name__}")
    import torch

    from fluximport.parity.record.torch_watcher import TorchWatcher

    if isinstance(module, torch.jit.ScriptModule):
        raise FluxImportError("TorchScript runs no hooks, so it cannot be recorded. Pass the module it was made from.")
    recorder = Recorder("torch", record_only)
    paths = _paths_of_modules(module)
    state, same_as = _state(torch, module)
    arguments = dict(arrays_in({**dict(enumerate(args)), **kwargs}))
    watcher = TorchWatcher(module, {name: state[name] for name in state if name not in same_as}, recorder, arguments)
    with ExitStack() as stack:
        stack.enter_context(_leaving_no_mark(torch, module))
        stack.enter_context(_restoring(torch, arguments.values()))
        # A compiled model would trace the hooks. PyTorch before 2.6 has no way to stop that.
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for child, description in _descriptions(torch, module, paths).items():
            watcher.watch(child, paths[child][0], description, stack)
        with watcher.operations.running():
            output = module(*args, **kwargs)
        run = watcher.finish(output)
    trace = recorder.finish(_layers_to_call(torch, paths), "Call model.eval() first.")
    recording = recording_of(trace)
    recording.samples = _samples(torch, state, same_as)
    recording.constants = list(watcher.constants.numbers)
    recording.weight_uses = watcher.weight_uses.found()
    recording.run = run
    return trace


def _paths_of_modules(model: Any) -> dict[Any, list[str]]:
    """Each submodule, with every path that leads to it."""
    paths: dict[Any, list[str]] = {}
    for path, child in model.named_modules(remove_duplicate=False):
        # A parametrization computes a weight, not an activation.
        if "parametrizations" not in path.split("."):
            paths.setdefault(child, []).append(path)
    return paths


def _descriptions(torch: Any, model: Any, paths: Mapping[Any, list[str]]) -> dict[Any, RecordedModule]:
    """What the trace says of each submodule that can have hooks."""
    holders = {prefix for name in model.state_dict() for prefix in prefixes(name)}
    tables = {id(child.weight): names[0] for child, names in paths.items() if isinstance(child, torch.nn.Embedding)}
    descriptions = {}
    for child, names in paths.items():
        if not isinstance(child, torch.jit.ScriptModule):
            tied_to = tables.get(id(child.weight), "") if type(child) is torch.nn.Linear else ""
            descriptions[child] = _describe(child, names, holders, tied_to)
    return descriptions


def _layers_to_call(torch: Any, paths: Mapping[Any, list[str]]) -> list[str]:
    """The layers with weights. Attention applies its output projection without calling it, so that does not count."""
    inlined = {child.out_proj for child in paths if isinstance(child, torch.nn.MultiheadAttention)}
    return [names[0] for child, names in paths.items() if child not in inlined and _is_layer(torch, child)]


def _state(torch: Any, module: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The model's tensors by name and, for each later name of a tied tensor, its first."""

    def identity(tensor: Any) -> Any:
        if not _has_values(torch, tensor):
            return id(tensor)
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    state = {name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    # A hook may put copies in the state dict, but the model computes with its own parameters.
    listed = {identity(tensor) for tensor in state.values()}
    state |= {name: tensor for name, tensor in module.named_parameters() if identity(tensor) not in listed}
    if lazy := [name for name, tensor in state.items() if torch.nn.parameter.is_lazy(tensor)]:
        raise FluxImportError(f"{listing(lazy, 3)} has no values yet. Load the weights, or call the model once first.")
    first_names: dict[Any, str] = {}
    firsts = {name: first_names.setdefault(identity(tensor), name) for name, tensor in state.items()}
    return state, {name: first for name, first in firsts.items() if first != name}


def _has_values(torch: Any, tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not tensor.is_meta and not tensor.is_quantized


def _samples(torch: Any, state: Mapping[str, Any], same_as: Mapping[str, str]) -> dict[str, Sample]:
    samples = {}
    for name, tensor in state.items():
        is_packed = tensor.is_floating_point() and tensor.element_size() == 1
        if _has_values(torch, tensor) and not is_packed and not tensor.is_complex():
            values = tensor.detach().reshape(-1)[sampled(tensor.numel())].tolist()
            samples[name] = Sample(tuple(tensor.shape), tuple(map(float, values)), same_as.get(name, ""))
    return samples


def _is_layer(torch: Any, module: Any) -> bool:
    is_container = isinstance(module, torch.nn.ParameterList | torch.nn.ParameterDict)
    return not is_container and bool(list(module.parameters(recurse=False)))


@contextmanager
def _leaving_no_mark(torch: Any, model: Any) -> Iterator[None]:
    training = (module for module in model.modules() if module.training)
    buffers = [(m, name, buffer, buffer.clone()) for m in training for name, buffer in m.named_buffers(recurse=False)]
    # The fused transformer path skips its layers, and hands on nested tensors.
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)
            for module, name, buffer, before in buffers:
                setattr(module, name, buffer.copy_(before))


@contextmanager
def _restoring(torch: Any, inputs: Iterable[Any]) -> Iterator[None]:
    """Undo what a model does to its inputs in place, as with `x /= 255`.

    A blueprint that is made from them afterwards would otherwise hide that step's absence from the port.
    """
    copies = [(tensor, tensor.clone()) for tensor in inputs if _has_values(torch, tensor)]
    try:
        yield
    finally:
        for tensor, before in copies:
            is_unchanged = (tensor == before) | (tensor.isnan() & before.isnan())
            if not is_unchanged.all():
                tensor.copy_(before)


def _describe(module: Any, names: list[str], holders: set[str], tied_to: str) -> RecordedModule:
    settings = {name: getattr(module, name, None) for name in ("stride", "padding", "dilation")}
    window = {name: repr(value) for name, value in settings.items() if isinstance(value, int | tuple | str)}
    # Wrappers such as activation checkpointing change the names in a state dict.
    has_weights = names[0] in holders or next(module.parameters(), None) is not None
    kind = type(module).__name__
    return RecordedModule(
        kind, has_weights, epsilon_of(module), window, module.training, names[1:], tied_to, heads_of(module)
    )
