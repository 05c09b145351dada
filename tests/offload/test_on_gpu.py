"""Offloading on a real GPU, where host memory is another memory."""

import jax
import numpy as np
import optax
import pytest
import steps

import zerojax
from zerojax.compiler import homes

pytestmark = pytest.mark.gpu
WIDTH = 2048


@pytest.mark.parametrize("case", [steps.scanned_layers, steps.two_updates])
@pytest.mark.parametrize(
    "options",
    [{}, {"stage": 3, "offload_params": "host", "microbatches": 2}, {"donate": False}],
    ids=["optimizer", "params", "kept"],
)
def test_host_offload_equals_the_plain_step(case, options, monkeypatch):
    monkeypatch.setattr(homes, "HOST_PIECE_BYTES", 4000)
    with jax.default_matmul_precision("highest"):
        made = case()
        results = made.run(steps.wrap(made.step, 1, offload_optimizer="host", **options))
        steps.assert_close(results, made.run(jax.jit(made.step)))


def test_disk_offload_equals_the_plain_step(tmp_path):
    disk, case = zerojax.Disk(tmp_path), steps.scanned_layers()
    with jax.default_matmul_precision("highest"):
        step = steps.wrap(case.step, 1, stage=3, offload_optimizer=disk, offload_params=disk)
        steps.assert_close(case.run(step), case.run(jax.jit(case.step)))


def test_the_peak_falls_by_the_size_of_the_moments_and_the_step_compiles_once():
    def make():
        params = {"w": jax.numpy.zeros((64, WIDTH, WIDTH)), "b": jax.numpy.zeros((64, WIDTH))}
        return steps.state_of(params, optax.adam(1e-3))

    device, train_step = jax.devices()[0], steps.step_for(steps.scanned_loss)
    batch = dict.fromkeys("xy", np.ones((8, WIDTH), np.float32))
    before = device.memory_stats()["bytes_in_use"]
    state = zerojax.init(make, mesh=steps.mesh(1), offload="host")
    step = steps.wrap(train_step, 1, offload_optimizer="host")
    for _ in range(3):
        state, _ = jax.block_until_ready(step(state, batch))
    size, moment = state.params["w"].nbytes, state.opt_state[0].mu["w"]
    assert device.memory_stats()["bytes_in_use"] - before < 1.1 * size
    assert (moment.sharding.memory_kind, moment.dtype) == ("pinned_host", np.float32)
    assert len(step._signatures) == 1
    resident = steps.wrap(train_step, 1).report(jax.eval_shape(make), batch)
    assert resident.peak_bytes - step.report(state, batch).peak_bytes > 0.7 * 2 * size
