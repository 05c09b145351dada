"""GPT-2: learned positions, LayerNorm, GELU, and an output layer tied to the embedding."""

import dataclasses

import flax.linen as nn
import jax

from zerojax.models.layers import Attention, DecoderConfig, Table, check_length, projection, stack


@dataclasses.dataclass(frozen=True)
class GPTConfig(DecoderConfig):
    """`hidden` is the MLP's width, by default four times the model's."""

    hidden: int | None = None
    norm_epsilon: float = 1e-5


def _norm(config: GPTConfig, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(config.norm_epsilon, config.dtype, name=name)


class _MLP(nn.Module):
    config: GPTConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        hidden = projection(config, config.hidden or 4 * config.width, "up", True)(x)
        return projection(config, config.width, "out", True)(nn.gelu(hidden))


class _Block(nn.Module):
    config: GPTConfig
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        config = self.config
        drop = nn.Dropout(config.dropout, deterministic=not self.train)
        attention = Attention(config, config.heads, True, True, name="attention")
        x += drop(attention(_norm(config, "attention_norm")(x)))
        x += drop(_MLP(config, name="mlp")(_norm(config, "mlp_norm")(x)))
        return x, None


class GPT(nn.Module):
    """Maps `[rows, tokens]` ids to logits. Dropout needs `train=True` and a "dropout" key."""

    config: GPTConfig

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        config = self.config
        check_length(config, tokens)
        table = Table(config.vocab_size, config.width, config.model_axis, name="tokens")
        positions = Table(config.context, config.width, name="positions").embedding
        x = (table(tokens) + positions[: tokens.shape[1]]).astype(config.dtype)
        x = nn.Dropout(config.dropout, deterministic=not train)(x)
        return table.logits(_norm(config, "norm")(stack(_Block, config, x, train)))
