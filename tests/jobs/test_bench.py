import json

import pytest
from processes import finished

from zerojax.__main__ import main

SMALL = [
    f"--gin_param={line}"
    for line in ("GPTConfig.layers=1", "GPTConfig.context=16", "Bench.steps=4", "Bench.warmup=1")
]


def test_each_stage_learns_the_same_and_holds_less(capsys):
    assert main(["bench", "--json", "--gin_param=Bench.peak_tflops=2", *SMALL]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["stage"] for row in rows] == [0, 1, 2, 3]
    for row in rows:
        assert row["last_loss"] == pytest.approx(rows[0]["last_loss"], rel=1e-4)
        assert row["last_loss"] < row["first_loss"] - 0.5
        assert row["tokens_per_s"] == pytest.approx(32 * 16 / row["step_time_s"])
        assert row["mfu"] == pytest.approx(row["tflops_per_device"] / 2)
    held = [row["state_bytes"] for row in rows]
    assert held == sorted(set(held), reverse=True) and held[3] < held[0] / 4


def test_the_module_simulates_devices_and_layers_its_configs(tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be " * 20)
    configs = ("stage3", "fp16", "accumulate", "clip", "remat")
    output = finished("-m", "zerojax.bench", *configs, "--data", tmp_path / "text.txt", *SMALL)
    assert "on 4 x cpu" in output and "64 x 16 tokens" in output and "remat='layers'" in output
    [row] = [line.split() for line in output.splitlines() if line.startswith("    ")]
    assert row[0] == "3" and float(row[-1]) < float(row[-2]) - 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt2_smal"], "Did you mean 'gpt2_small'"),
        (["--gin_param", "wrap.stag=3"], "Did you mean 'stage'"),
        (["--gin_param", "wrap.stage=7"], "stage=7"),
        (["--gin_param", "Config.batch_size=12"], "8 devices"),
        (["--gin_param", "GPTConfig.vocab_size=16"], "256 or more"),
        (["--data", "absent.txt"], "absent.txt cannot be read"),
    ],
)
def test_bad_input_is_one_line(arguments, message, capsys):
    assert main(["bench", *arguments]) == 1
    out, err = capsys.readouterr()
    assert message in err and err.count("\n") == 1 and not out
