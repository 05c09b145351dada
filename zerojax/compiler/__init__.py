"""A small compiler in front of XLA: call -> trace -> classify -> plan -> passes -> jax.jit."""
