"""Causal attention, by the fastest kernel that the platform has for the run's precision."""

import jax
import jax.numpy as jnp

KERNELS = ("auto", "xla", "cudnn")


def _cudnn_runs(head_width: int) -> bool:
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version:
        return False
    return float(device.compute_capability) >= 8.0 and head_width <= 128 and head_width % 8 == 0


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, kernel: str, half_precision: bool
) -> jax.Array:
    """Attends over `[rows, tokens, heads, width]` arrays; `k` and `v` may have fewer heads."""
    dtype = q.dtype
    if kernel == "auto":
        half = half_precision or dtype != jnp.float32
        kernel = "cudnn" if half and _cudnn_runs(q.shape[-1]) else "xla"
    if kernel == "xla":
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)
    if dtype == jnp.float32:
        # bf16 in fp16 runs too: no loss scale protects the cotangents of a cast made here.
        q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return attended.astype(dtype)
