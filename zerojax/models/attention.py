"""Causal attention, by the fastest kernel that the platform has for the run's precision."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

KERNELS = ("auto", "xla", "cudnn", "splash")


def _cudnn_runs(head_width: int) -> bool:
    device = jax.local_devices()[0]
    cuda = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8.0
    return cuda and head_width <= 128 and head_width % 8 == 0


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, model_axis: str | None) -> jax.Array:
    """Never chosen by "auto": it cannot be split into micro-batches."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    mesh = jax.sharding.get_abstract_mesh()
    on_tpu = "TPU" in (mesh.abstract_device or jax.local_devices()[0]).device_kind
    tokens = q.shape[1]
    blocks: Any = [math.gcd(tokens, 512)] * 8  # for forward, and for both kernels of backward

    def local(*qkv: jax.Array) -> jax.Array:
        q, k, v = (x.swapaxes(1, 2) for x in qkv)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([splash.CausalMask((tokens, tokens))] * q.shape[1]),
            block_sizes=splash.BlockSizes(*blocks),
            interpret=not on_tpu,
        )
        attended = jax.vmap(kernel)(q * q.shape[-1] ** -0.5, k, v)
        return jnp.swapaxes(attended, 1, 2)  # pyright: ignore[reportArgumentType]

    if mesh.size == 1 or (mesh.empty and jax.device_count() == 1):
        return local(q, k, v)
    if mesh.empty:  # `wrap` then traces again, under its own
        raise ValueError(
            "XLA cannot partition splash attention. Run it under a mesh: jax.set_mesh."
        )
    spec = jax.P(tuple(name for name in mesh.axis_names if name != model_axis), None, model_axis)
    return jax.shard_map(local, in_specs=spec, out_specs=spec, check_vma=False)(q, k, v)


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    kernel: str | Callable[..., jax.Array],
    half_precision: bool,
    model_axis: str | None = None,
) -> jax.Array:
    """Attends over `[rows, tokens, heads, width]` arrays; `k` and `v` may have fewer heads."""
    dtype = q.dtype
    if kernel == "auto":
        half = half_precision or dtype != jnp.float32
        kernel = "cudnn" if half and _cudnn_runs(q.shape[-1]) else "xla"
    if kernel == "xla":
        if dtype == jnp.float16 and jax.default_backend() == "cpu":  # JAX's refuses that pair
            wide = (x.astype(jnp.float32) for x in (q, k, v))
            return jax.nn.dot_product_attention(*wide, is_causal=True).astype(dtype)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)
    if dtype == jnp.float32:
        # bf16 in fp16 runs too: no loss scale protects the cotangents of a cast made here.
        q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    if callable(kernel):
        return kernel(q, k, v).astype(dtype)
    if kernel == "splash":
        return _splash(q, k, v, model_axis).astype(dtype)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return attended.astype(dtype)
