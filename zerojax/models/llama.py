"""The Llama family: rotary positions, RMSNorm, grouped-query attention and a gated MLP."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from zerojax.errors import ConfigError
from zerojax.models.layers import Attention, DecoderConfig, Table, check_length, projection, stack


@dataclasses.dataclass(frozen=True)
class LlamaConfig(DecoderConfig):
    """A decoder's settings, and those that differ within the family.

    Attributes:
      hidden: The MLP's width; by default 8/3 of the model's, rounded up to a multiple of 128.
      kv_heads: Heads of keys and values; by default one for each query head.
      head_dim: The width of a head; by default `width / heads`.
      rope_stretch: Llama 3's `(factor, low, high, original context)`, for long contexts.
      qkv_bias: Whether queries, keys and values have a bias, as in Qwen2.
      tied: Whether the output layer is the embedding.
    """

    hidden: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000.0
    rope_stretch: tuple[float, float, float, int] | None = None
    qkv_bias: bool = False
    tied: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_heads is not None and self.heads % self.kv_heads:
            raise ConfigError(f"kv_heads={self.kv_heads} must divide heads={self.heads}.")
        if self.head_width % 2:
            raise ConfigError(f"Rotary positions need heads of even width, not {self.head_width}.")

    @property
    def head_width(self) -> int:
        return self.head_dim or super().head_width

    @property
    def mlp_width(self) -> int:
        return self.hidden or -(-self.width // 48) * 128


def _frequencies(config: LlamaConfig) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_width, 2) / config.head_width)
    if config.rope_stretch:
        factor, low, high, original = config.rope_stretch
        kept = np.clip((original * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    return frequencies.astype(np.float32)


def _rotate(config: LlamaConfig, x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1], dtype=jnp.float32)[:, None, None] * _frequencies(config)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def _norm(config: LlamaConfig, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(config.norm_epsilon, config.dtype, name=name)


class _MLP(nn.Module):
    config: LlamaConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        gate, up = (projection(config, config.mlp_width, name, False)(x) for name in ("gate", "up"))
        return projection(config, config.width, "out", False)(nn.silu(gate) * up)


class _Block(nn.Module):
    config: LlamaConfig
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        config = self.config
        drop = nn.Dropout(config.dropout, deterministic=not self.train)
        kv_heads, rotate = config.kv_heads or config.heads, functools.partial(_rotate, config)
        attention = Attention(config, kv_heads, config.qkv_bias, False, rotate, name="attention")
        x += drop(attention(_norm(config, "attention_norm")(x)))
        x += drop(_MLP(config, name="mlp")(_norm(config, "mlp_norm")(x)))
        return x, None


class Llama(nn.Module):
    """Maps `[rows, tokens]` ids to logits. Dropout needs `train=True` and a "dropout" key."""

    config: LlamaConfig

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        config = self.config
        check_length(config, tokens)
        table = Table(config.vocab_size, config.width, config.model_axis, name="tokens")
        x = nn.Dropout(config.dropout, deterministic=not train)(table(tokens).astype(config.dtype))
        x = _norm(config, "norm")(stack(_Block, config, x, train))
        head = (
            table
            if config.tied
            else Table(config.vocab_size, config.width, config.model_axis, name="head")
        )
        return head.logits(x)
