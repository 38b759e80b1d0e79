"""`blueprint`: a model with an example of its input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fluximport.errors import RuleError
from fluximport.targets.flax_types import is_linen, loaded_classes


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A model with the arguments that run it. Made by `blueprint`."""

    module: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    rngs: Any = None
    call: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"blueprint({type(self.module).__name__})"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example arguments, with zeros for each `ShapeDtypeStruct`. Call it while tracing."""

        def example(leaf: Any) -> Any:
            return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

        args, kwargs = jax.tree.map(example, (self.args, dict(self.kwargs)))
        return args, kwargs


def blueprint(module: Any, /, *example_args: Any, rngs: Any = None, **kwargs: Any) -> Blueprint:
    """Describe a model and an example of its input for `like=`, so that its data flow can be read.

    Args:
        module: A linen, NNX or Equinox module, a built Keras model, a pytree or dataclass of arrays, or a function
            that builds one of these.
        *example_args: The model's input, or for a linen module the arguments of `module.init`. The model is only
            traced, so they may be `jax.ShapeDtypeStruct`s.
        rngs: For a linen module, the seed of the leaves that keep their initial values. It defaults to
            `jax.random.key(0)`.
        **kwargs: The model's keyword arguments. With the keyword `call`, any model but a linen module runs as
            `call(model, *example_args, **kwargs)`, instead of `model(*example_args, **kwargs)`.

    Returns:
        An object to pass as `like=`.

    Examples:
        >>> from flax import linen
        >>> weights = {"weight": np.ones((2, 3)), "bias": np.ones(2)}
        >>> like = fx.blueprint(linen.Dense(2), np.zeros((1, 3)))
        >>> fx.import_torch_ckpt(weights, like=like)["params"]["kernel"].shape
        (3, 2)
        >>> params = {"weight": np.zeros((2, 3)), "bias": np.zeros(2)}
        >>> like = fx.blueprint(params, np.zeros(3), call=lambda p, x: p["weight"] @ x + p["bias"])
        >>> fx.import_torch_ckpt(weights, like=like)["weight"].shape
        (2, 3)
    """
    if is_linen(module, "Module"):
        return Blueprint(module, example_args, kwargs, rngs)
    if isinstance(module, type) and issubclass(module, loaded_classes("flax.linen", "Module")):
        raise RuleError(f"fx.blueprint takes an instance of a linen module, not the class {module.__name__}")
    call = kwargs.pop("call", None)
    if not callable(module if call is None else call):
        raise RuleError(
            f"a {type(module if call is None else call).__name__} cannot be called. Pass the function that runs the "
            "model: fx.blueprint(params, x, call=forward) runs forward(params, x)."
        )
    return Blueprint(module, example_args, kwargs if rngs is None else {**kwargs, "rngs": rngs}, call=call)
