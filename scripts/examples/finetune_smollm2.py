"""Fine-tune SmolLM2 in JAX, in full and with LoRA, and export both for transformers and PEFT.

python -m scripts.examples.finetune_smollm2 OUT [--steps 3]

It writes OUT/full, OUT/adapter and OUT/merged. Comparing their logits needs `pip install torch transformers peft`.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import fluximport as fx
from scripts.examples.port_smollm2 import REPOSITORY, RULES, SOURCE, Block, SmolLM2, like

CHAT = (
    "<|im_start|>user\nWhat does fluximport do?<|im_end|>\n"
    "<|im_start|>assistant\nIt moves weights from PyTorch to JAX, and back.<|im_end|>"
)


def add_lora(model: SmolLM2, rank: int, rngs: nnx.Rngs) -> None:
    """Give the query and value projections of each layer a pair of factors."""

    @nnx.vmap
    def add(block: Block, rngs: nnx.Rngs) -> None:
        for name in ("q_proj", "v_proj"):
            linear = getattr(block.self_attn, name)
            layer = nnx.LoRALinear(linear.in_features, linear.out_features, lora_rank=rank, use_bias=False, rngs=rngs)
            layer.kernel = linear.kernel
            setattr(block.self_attn, name, layer)

    add(model.layers, rngs.split(len(model.layers.input_layernorm.scale)))


def train(model: SmolLM2, trained: type[nnx.Param], rate: float, tokens: np.ndarray, steps: int) -> np.ndarray:
    """Take some steps on the parameters of this type, in place, and give the logits after them."""
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=trained)

    def loss(model: SmolLM2) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()

    @nnx.jit
    def step(model: SmolLM2, optimizer: nnx.Optimizer) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trained))(model)
        optimizer.update(model, gradients)
        return value

    print(f"Loss, training {trained.__name__}:", *(f"{step(model, optimizer):.3f}" for _ in range(steps)))
    return np.asarray(nnx.jit(SmolLM2.__call__)(model, tokens))


def finetune(source: str, like: object, tokens: np.ndarray, out: Path, steps: int) -> dict[str, np.ndarray]:
    """Write the three folders, and give the JAX logits that each should reproduce."""
    model = fx.import_torch_ckpt(source, RULES, like=like)
    full = train(model, nnx.Param, 1e-5, tokens, steps)
    # The template is bfloat16, which would round most of so short a training away.
    fx.export_torch_ckpt(model, out / "full", RULES, template=source, dtype="float32")

    model = fx.import_torch_ckpt(source, RULES, like=like)
    add_lora(model, 8, nnx.Rngs(0))
    adapted = train(model, nnx.LoRAParam, 1e-3, tokens, steps)
    fx.export_adapter(model, out / "adapter", RULES, template=source)
    fx.export_torch_ckpt(model, out / "merged", RULES, template=source, dtype="float32")
    return {"full": full, "adapter": adapted, "merged": adapted}


def pytorch_logits(folder: Path, tokens: np.ndarray) -> np.ndarray:
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    if (folder / "adapter_config.json").exists():
        # The adapter names its base, which would load as bfloat16.
        model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    tokens = np.array([Tokenizer.from_pretrained(REPOSITORY).encode(CHAT).ids])
    for name, logits in finetune(SOURCE, like, tokens, arguments.out, arguments.steps).items():
        difference = np.abs(pytorch_logits(arguments.out / name, tokens) - logits).max()
        print(f"{name}: PyTorch differs by at most {difference:.1e}, in logits of up to {np.abs(logits).max():.0f}")


if __name__ == "__main__":
    main()
