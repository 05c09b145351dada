"""The schedules against rates recorded from DeepSpeed 0.20.4, whose optimizer had lr=0.005."""

import inspect
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

from zerojax import ConfigError, schedules

RECORDED = Path(__file__).with_name("deepspeed_schedules.jsonl").read_text().splitlines()
BUILDERS = {
    "WarmupLR": (schedules.warmup_lr, {"warmup_max_lr": 0.005}),
    "WarmupDecayLR": (schedules.warmup_decay_lr, {}),
    "WarmupCosineLR": (schedules.warmup_cosine_lr, {"lr": 0.005}),
    "OneCycle": (schedules.one_cycle, {}),
    "LRRangeTest": (schedules.lr_range_test, {}),
}


def values(builder, params, count):
    known = inspect.signature(builder).parameters
    schedule = builder(**{name: value for name, value in params.items() if name in known})
    return jax.jit(schedule)(np.arange(count, dtype=np.int32))


@pytest.mark.parametrize("case", list(map(json.loads, RECORDED)), ids=lambda case: case["type"])
def test_schedule_equals_deepspeeds(case):
    builder, from_optimizer = BUILDERS[case["type"]]
    rates = values(builder, from_optimizer | case["params"], len(case["lr"]))
    np.testing.assert_allclose(rates, case["lr"], rtol=5e-6, atol=1e-12)
    if "beta1" in case:
        momenta = values(schedules.one_cycle_momentum, case["params"], len(case["beta1"]))
        np.testing.assert_allclose(momenta, case["beta1"], rtol=1e-6)


def test_schedules_take_python_integers_and_the_largest_count():
    assert schedules.warmup_lr(0.1, warmup_num_steps=10)(10) == pytest.approx(0.1)
    assert schedules.warmup_cosine_lr(1.0, 100, warmup_num_steps=5)(2**31 - 1) == pytest.approx(
        1e-4
    )
    sawtooth = schedules.one_cycle(0.0, 1.0, cycle_first_step_size=4, cycle_second_step_size=0)
    assert [float(sawtooth(n)) for n in range(6)] == [0, 0.25, 0.5, 0.75, 0, 0]


@pytest.mark.parametrize(
    ("builder", "arguments", "name"),
    [
        (schedules.warmup_lr, (0.1,), {"warmup_type": "cosine"}),
        (schedules.warmup_lr, (0.1,), {"warmup_num_steps": "auto"}),
        (schedules.warmup_decay_lr, (), {"total_num_steps": 0}),
        (schedules.warmup_cosine_lr, (0.1, 10), {"cos_min_ratio": math.nan}),
        (schedules.lr_range_test, (), {"lr_range_test_step_size": 0}),
        (schedules.one_cycle, (0.1,), {"cycle_max_lr": -1.0}),
        (schedules.one_cycle, (0.1, 1.0), {"cycle_first_step_size": 0}),
        (schedules.one_cycle_momentum, (), {"cycle_max_mom": 1.0}),
    ],
)
def test_bad_parameter_is_named(builder, arguments, name):
    with pytest.raises(ConfigError, match=f"{next(iter(name))}=.* is not valid. Use"):
        builder(*arguments, **name)
