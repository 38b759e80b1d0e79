"""Recording a PyTorch model, with hooks. Nothing here imports JAX."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from fluximport.errors import FluxImportError
from fluximport.formats.live import is_torch_module
from fluximport.parity.record.recorder import Recorder, arrays_in, epsilon_of, heads_of, inputs_in
from fluximport.parity.recording import Array, Module, Sample, sampled
from fluximport.parity.trace import Trace
from fluximport.patterns import prefixes


def record_torch(module: Any, /, *args: Any, record_only: str | Sequence[str] | None = None, **kwargs: Any) -> Trace:
    """Call a PyTorch module once, and record the output of each of its submodules. JAX is not needed.

    The module is left as it was, batch statistics included. A warning says if it is in training mode.

    Args:
        module: A `torch.nn.Module`. It is called with `args` and `kwargs`, without gradients.
        record_only: Patterns, as in rules, for the subtrees to keep. This bounds memory.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()).eval()
    >>> list(fx.record_torch(model, torch.ones(1, 3)))
    ['0', '1', '<model>']
    """
    if not is_torch_module(module):
        raise FluxImportError(f"record_torch takes a torch.nn.Module, not a {type(module).__name__}")
    import torch

    if isinstance(module, torch.jit.ScriptModule):
        raise FluxImportError("TorchScript runs no hooks, so it cannot be recorded. Pass the module it was made from.")
    recorder = Recorder("torch", record_only)
    paths: dict[Any, list[str]] = {}
    for path, child in module.named_modules(remove_duplicate=False):
        # A parametrization computes a weight, not an activation.
        if "parametrizations" not in path.split("."):
            paths.setdefault(child, []).append(path)
    holders = {prefix for name in module.state_dict() for prefix in prefixes(name)}
    tables = {id(child.weight): names[0] for child, names in paths.items() if isinstance(child, torch.nn.Embedding)}
    with ExitStack() as stack:
        stack.enter_context(_leaving_no_mark(torch, module))
        # A compiled model would trace the hooks. PyTorch before 2.6 has no way to stop that.
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for child, names in paths.items():
            if not isinstance(child, torch.jit.ScriptModule):
                tied_to = tables.get(id(child.weight), "") if type(child) is torch.nn.Linear else ""
                _watch(child, names[0], _describe(child, names, holders, tied_to), recorder, stack)
        module(*args, **kwargs)
    # Attention applies its output projection without calling it.
    inlined = {child.out_proj for child in paths if isinstance(child, torch.nn.MultiheadAttention)}
    weighted = [names[0] for child, names in paths.items() if child not in inlined and _is_layer(torch, child)]
    return recorder.finish(weighted, "Call model.eval() first.", _samples(torch, module))


def _samples(torch: Any, module: Any) -> dict[str, Sample]:
    samples = {}
    first_names: dict[tuple[Any, ...], str] = {}
    for name, tensor in module.state_dict().items():
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if is_plain and tensor.is_floating_point() and tensor.element_size() > 1:
            first = first_names.setdefault((tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()), name)
            values = tensor.reshape(-1)[sampled(tensor.numel())].tolist()
            samples[name] = Sample(tuple(tensor.shape), tuple(values), "" if first == name else first)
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


def _describe(module: Any, names: list[str], holders: set[str], tied_to: str) -> Module:
    settings = {name: getattr(module, name, None) for name in ("stride", "padding", "dilation")}
    window = {name: repr(value) for name, value in settings.items() if isinstance(value, int | tuple | str)}
    # Wrappers such as activation checkpointing change the names in a state dict.
    has_weights = names[0] in holders or next(module.parameters(), None) is not None
    kind = type(module).__name__
    return Module(kind, has_weights, epsilon_of(module), window, module.training, names[1:], tied_to, heads_of(module))


def _watch(module: Any, path: str, description: Module, recorder: Recorder, stack: ExitStack) -> None:
    is_wanted = any(map(recorder.wants, (path, *description.aliases)))
    running: list[list[Array]] = []

    def before(_: Any, args: Any, kwargs: Any) -> None:
        running.append(recorder.copies(inputs_in(args, kwargs)) if is_wanted else [])

    def after(_: Any, args: Any, output: Any) -> None:
        recorder.add(path, description, running.pop(), dict(arrays_in(output)) if is_wanted else {})

    stack.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
    stack.callback(module.register_forward_hook(after).remove)
