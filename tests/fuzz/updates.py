"""Random ways to turn a gradient into new weights.

Each part takes the weights that it is to update. It returns its initial state, and
f(run, weights, gradient, state, rate) -> (weights, state).
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fuzz.draft import Role, Table, global_norm
from jax import lax
from jax.flatten_util import ravel_pytree

import zerojax

UPDATES = Table()
RATE = 0.1


def _each(rule):
    return lambda p, g, rate: jax.tree.map(lambda p, g: rule(p, g, rate).astype(p.dtype), p, g)


def _through_updates(p, g, rate):
    return optax.apply_updates(p, jax.tree.map(lambda g: -rate * g, g))


def _optax_built_inside(p, g, rate):
    tx = optax.sgd(rate)
    return optax.apply_updates(p, tx.update(g, tx.init(p))[0])


# These all mean `p - rate * g`, and must agree under every option.
SPELLINGS = {
    "p - rate * g": _each(lambda p, g, rate: p - rate * g),
    "p - g / 10": _each(lambda p, g, rate: p - g / (1 / rate)),
    "-g * rate + p": _each(lambda p, g, rate: -g * rate + p),
    "p - g / 4 * (4 * rate)": _each(lambda p, g, rate: p - g / 4 * (4 * rate)),
    "two halves": _each(lambda p, g, rate: p - rate / 2 * g - rate / 2 * g),
    "p.at[...].add": _each(lambda p, g, rate: p.at[...].add((-rate * g).astype(p.dtype))),
    "flattened": _each(lambda p, g, rate: (p.ravel() - rate * g.ravel()).reshape(p.shape)),
    "apply_updates": _through_updates,
    "optax.sgd": _optax_built_inside,
}


def draw_update(c, weights):
    """Returns the name of the optimizer's state, and f(run, p, g, state) -> (p, state)."""
    before = len(c.ingredients)
    state, update = c.pick(UPDATES, weights)
    by_hand = not c.ingredients[before].startswith(("optax", "fused"))
    name = None if state is None else c.slot("optimizer", Role.MOMENTS, state)
    rate = _draw_rate(c)
    own_clip = _draw_own_clip(c)

    def apply(run, p, g, state):
        # An optimizer's gradient is what its `update` is given, and a hand-written rule's is what
        # `jax.grad` returns.
        g = own_clip(run.enter(g)) if by_hand else run.enter(own_clip(g))
        return update(run, p, g, state, rate(run))

    return name, apply


def _draw_rate(c):
    rate = c.coefficient("rate", RATE / c.gain)
    if "progress" in c.traits:
        return lambda run: rate(run) * (1 - run.inputs["progress"])
    if c.chance(0.02):
        c.ingredients.append("huge_int")
        c.traits.add("python_control")
        name = c.slot("tokens", Role.READ, 3 * 10**9, static=True)
        return lambda run: rate(run) * jnp.minimum(1, run.inputs[name] / 4e9)
    if c.chance(0.1):
        c.ingredients.append("warmup")
        count = c.counter()
        return lambda run: rate(run) * jnp.minimum(1, (count(run) + 1).astype(jnp.float32) / 5)
    return rate


def _draw_own_clip(c):
    # With an optimizer built inside a hand-written rule, the two definitions would differ.
    if "equivalent" in c.traits or not c.chance(0.15):
        return lambda g: g
    c.ingredients.append("own_clip")

    def clip(g):
        factor = jnp.minimum(1, 0.7 * c.gain / (global_norm(g) + 1e-9))
        return jax.tree.map(lambda g: (g * factor).astype(g.dtype), g)

    return clip


def _moments(c, like):
    """State as in the middle of a run: zeros would hide a swap, and make Adam's step noise."""

    def fill(path, x):
        if "hyperparams" in jax.tree_util.keystr(path) and x.dtype.kind != "i":
            return np.full(x.shape, RATE, x.dtype)
        if x.dtype.kind in "iub":
            return np.ones(x.shape, x.dtype)
        return np.asarray(c.numbers.uniform(0.002, 0.01, x.shape)).astype(x.dtype)

    return jax.tree.map_with_path(fill, like)


_HAND = {"never": "optax_only", "refused": "unclear_gradient"}
_HAND_WITH_STATE = _HAND | {"never": "optax_only tiny_loss"}


@UPDATES.add(9, traits="equivalent", **_HAND)
def sgd(c, weights):
    spelling = c.one_of(*SPELLINGS)
    c.ingredients.append(f"({spelling})")
    return None, lambda run, p, g, _, rate: (SPELLINGS[run.spelling or spelling](p, g, rate), None)


@UPDATES.add(1.5, **_HAND)
def decayed_sgd(c, weights):
    rule = _each(lambda p, g, rate: 0.99 * p - rate * g)
    return None, lambda run, p, g, _, rate: (rule(p, g, rate), None)


@UPDATES.add(1, never="optax_only complex", refused="unclear_gradient")
def projected_sgd(c, weights):
    rule = _each(lambda p, g, rate: jnp.clip(p - rate * g, -1, 1))
    return None, lambda run, p, g, _, rate: (rule(p, g, rate), None)


@UPDATES.add(0.7, traits="unusual", never="optax_only complex", refused="unclear_gradient")
def ravelled_sgd(c, weights):
    def update(run, p, g, _, rate):
        flat, unravel = ravel_pytree(p)
        return unravel((flat - rate * ravel_pytree(g)[0]).astype(flat.dtype)), None

    return None, update


@UPDATES.add(0.7, **_HAND)
def sgd_under_cond(c, weights):
    count, rule = c.counter(), SPELLINGS["p - rate * g"]
    return None, lambda run, p, g, _, rate: (
        lax.cond(count(run) > 0, lambda: rule(p, g, rate), lambda: p),
        None,
    )


@UPDATES.add(3, **_HAND_WITH_STATE)
def momentum(c, weights):
    kind = c.one_of("heavy ball", "average", "velocity", "Nesterov")
    c.ingredients.append(f"({kind})")

    def update(run, p, g, m, rate):
        share = {"average": 0.1, "velocity": rate}.get(kind, 1)
        m = jax.tree.map(lambda m, g: (0.9 * m + share * g).astype(m.dtype), m, g)
        move = jax.tree.map(lambda m, g: 0.9 * m + g, m, g) if kind == "Nesterov" else m
        return SPELLINGS["p - rate * g"](p, move, 1 if kind == "velocity" else rate), m

    return _moments(c, weights), update


@UPDATES.add(1, never="optax_only tiny_loss complex", refused="unclear_gradient")
def adam(c, weights):
    def update(run, p, g, state, rate):
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[0], g)
        v = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, state[1], g)
        move = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 1e-8), m, v)
        return SPELLINGS["p - rate * g"](p, move, rate), (m, v)

    return _moments(c, (weights, weights)), update


def _optax(c, weights, make):
    """`make` takes the rate. Some users build the optimizer once, and some inside the step."""
    outside = make(RATE / c.gain)
    inside = c.chance(0.4) and c.dtype == np.float32

    def update(run, p, g, state, rate):
        updates, state = (make(rate) if inside else outside).update(g, state, p)
        return optax.apply_updates(p, updates), state

    return _moments(c, jax.eval_shape(outside.init, weights)), update


@UPDATES.add(2)
def optax_sgd(c, weights):
    return _optax(c, weights, optax.sgd)


@UPDATES.add(6, never="tiny_loss")
def optax_momentum(c, weights):
    nesterov = c.chance(0.3)
    return _optax(c, weights, lambda rate: optax.sgd(rate, momentum=0.9, nesterov=nesterov))


@UPDATES.add(3, never="tiny_loss complex")
def optax_adamw(c, weights):
    settings = {"b2": 0.95, "eps": 1e-4, "weight_decay": 0.1}  # optax refuses less in fp16
    return _optax(c, weights, lambda rate: optax.adamw(rate / 4, **settings))


@UPDATES.add(2, never="tiny_loss")
def optax_chain(c, weights):
    first = c.one_of(optax.clip_by_global_norm(0.3), optax.add_decayed_weights(0.1))
    schedule = optax.linear_schedule(RATE, RATE / 2, 4)
    return _optax(c, weights, lambda _: optax.chain(first, optax.sgd(schedule, momentum=0.5)))


@UPDATES.add(0.7, never="tiny_loss half_weights complex")
def optax_injected(c, weights):
    return _optax(c, weights, lambda _: optax.inject_hyperparams(optax.sgd)(RATE, momentum=0.9))


@UPDATES.add(0.7, never="tiny_loss half_weights complex x64")
def optax_multi_steps(c, weights):
    return _optax(c, weights, lambda _: optax.MultiSteps(optax.sgd(RATE), 2))


@UPDATES.add(0.7, never="tiny_loss module")
def optax_partition(c, weights):
    labels = {name: "matrix" if w.ndim > 1 else "other" for name, w in weights.items()}
    rules = {"matrix": optax.sgd(RATE, momentum=0.9), "other": optax.sgd(RATE / 2)}
    return _optax(c, weights, lambda _: optax.partition(rules, labels))


@UPDATES.add(1, never="tiny_loss half_weights complex x64")
def fused_adamw(c, weights):
    """The reference is optax's AdamW, whose state has the same leaves."""
    settings = {"b2": 0.95, "weight_decay": 0.1}
    ours, theirs = zerojax.fused_adamw(RATE / 4, **settings), optax.adamw(RATE / 4, **settings)

    def update(run, p, g, state, rate):
        if not run.is_reference:
            updates, state = ours.update(g, state, p)
            return optax.apply_updates(p, updates), state
        theirs_state = jax.tree.structure(jax.eval_shape(theirs.init, p))
        updates, new = theirs.update(g, theirs_state.unflatten(jax.tree.leaves(state)), p)
        new = jax.tree.structure(state).unflatten(jax.tree.leaves(new))
        return optax.apply_updates(p, updates), new

    return _moments(c, jax.eval_shape(ours.init, weights)), update
