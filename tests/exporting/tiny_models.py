"""Tiny Hugging Face models, and their ports."""

import json

import jax
import numpy as np
import torch
from flax import nnx

import fluximport as fx
from scripts.examples import port_smollm2
from tests.support import randomized

RULES = port_smollm2.RULES
TOKENS = np.array([[1, 5, 9, 2, 19, 7]])


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100_000.0, "rms_norm_eps": 1e-5}
    return randomized(LlamaForCausalLM(LlamaConfig(**sizes | heads | {"tie_word_embeddings": True} | options)))


def save_llama(folder, dtype=torch.bfloat16, **options):
    """A folder as the Hub has them, with a tokenizer."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    llama().to(dtype).save_pretrained(folder, **options)
    tokenizer = Tokenizer(models.WordLevel({letter: at for at, letter in enumerate("abcdefghijklmnopqrst")}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template="{{ messages }}").save_pretrained(folder)
    return folder


def like(vocabulary=20):
    return port_smollm2.SmolLM2(nnx.Rngs(0), vocabulary, width=16, hidden=16, depth=2, heads=4, kv_heads=2)


def port(source, **options):
    return fx.import_torch_ckpt(source, RULES, like=like, **options)


def moved(model, step, seed=0):
    """As after training."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: np.asarray(leaf) + step * rng.standard_normal(leaf.shape, np.float32), model)


def load(folder):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


def assert_same_logits(reference, model, tokens=TOKENS):
    expected = jax.jit(lambda model: model(tokens))(model)
    np.testing.assert_allclose(reference(torch.tensor(tokens)).logits.detach(), expected, atol=1e-4)


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
