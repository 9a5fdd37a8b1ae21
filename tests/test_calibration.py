"""`carver calibrate`, around a card whose numbers the test has planted."""

from dataclasses import replace

import pytest
import tvm

import carver
from carver import _cli
from carver._api import resolve_target
from carver._constants import Constants
from carver._examples import Example
from carver._tuning import calibration, candidates, probes, reference, remote
from carver._tuning.cases import Case
from carver._tuning.fitting import Sweep, Timing
from carver._violations import violations

PROBLEM = Example(m=16, n=4096, k=4096, a="float16", b="uint4").problem()._with_constants(("Q", "S"))


@pytest.fixture
def card(script, monkeypatch):
    monkeypatch.setattr(candidates, "BUILDER", "tuning_fakes:ModelBuilder")
    monkeypatch.setitem(remote.BENCHES, False, "tuning_fakes:ModelBench")
    monkeypatch.setattr(reference, "case_of", lambda *_: Case(arguments=[], symbols=[], expected=[]))
    return script


def test_it_finds_the_planted_numbers_and_its_file_is_a_target(card, tmp_path, capsys):
    card.write([], card={"product": "NVIDIA H100 PCIe", "sms": 114})
    path = tmp_path / "card.toml"
    assert _cli.main(["calibrate", "-o", str(path)]) == 0
    assert capsys.readouterr().out == path.read_text()
    found = resolve_target(path)
    assert (found.name, found.sms, found.clock_ghz, found.memory_gb_per_s) == ("h100", 114, 1.755, 1850)
    assert found.matrix_macs_per_clock == pytest.approx(1024, rel=0.05)
    assert found.constants.launch_us == pytest.approx(4, rel=0.15)
    assert found.constants.memory_latency == pytest.approx(1500, rel=0.15)


def test_too_few_correct_kernels_give_no_file(card, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(probes, "products", lambda _: [Example(m=16, n=512, k=512, a="float16", b="float16")])
    card.write([], wrong=5)
    assert _cli.main(["calibrate", "-o", str(tmp_path / "card.toml")]) == 2
    assert "too few" in capsys.readouterr().err
    assert not (tmp_path / "card.toml").exists()


@pytest.mark.parametrize(("name", "words"), [("mine.toml", "it exists"), ("a.txt", ".toml"), ("no/a.toml", "folder")])
def test_a_bad_path_is_refused_before_anything_is_measured(name, words, tmp_path, capsys):
    (tmp_path / "mine.toml").write_text("mine")
    assert _cli.main(["calibrate", "-o", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err
    assert (tmp_path / "mine.toml").read_text() == "mine"


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "calibrate", lambda seconds: "text")
    assert [_cli.main(["calibrate", "--output=~/mine.toml"]) for _ in range(2)] == [0, 2]
    assert (tmp_path / "mine.toml").read_text() == "text"


@pytest.mark.parametrize("name", ["a100", "rtx3090", "h100", "b200", "rtx5090"])
def test_each_probe_has_several_matrix_kernels_that_can_run(name):
    target = resolve_target(name)
    for example in probes.products(target):
        problem = example.problem()._with_constants(example.constants)
        hints = probes.hints(problem, target)
        assert len(hints) >= 2
        assert not any(hint.instruction == "scalar" or any(violations(problem, hint, target)) for hint in hints)


def test_a_files_constants_change_the_predictions(tmp_path):
    (path := tmp_path / "slow.toml").write_text('base = "h100"\n[constants]\ndependent_launch_us = 5\n')
    usual, slow = (carver.hints(PROBLEM, target, top=1)[0].predicted_us for target in ("h100", path))
    assert slow - usual == pytest.approx(5 - Constants.dependent_launch_us, abs=0.02)
    path.write_text('base = "h100"\n[constants]\nissue_efficiency = 55\n')
    with pytest.raises(carver.InvalidArgument, match=r"line 3: issue_efficiency must be a number from .* to 1,"):
        carver.hints(PROBLEM, path)


def test_a_sweep_is_judged_by_the_models_order():
    """The tenth hint is twice as fast as the first, and the third is in between. All others are as predicted."""
    target = resolve_target("h100")
    hints = carver.hints(PROBLEM, target, top=10)
    times = [hint.predicted_us for hint in hints]
    times[2], times[9] = times[0] / 1.6, times[0] / 2
    timings = [
        Timing(PROBLEM, target, replace(hint, predicted_us=0), us) for hint, us in zip(hints, times, strict=True)
    ]
    verdict = Sweep(timings[::-1]).judge()
    assert verdict[:5] == pytest.approx((1, 10, 0.5, 0.5, 0.8))
    assert verdict.median_error < 0.002
    assert Sweep(timings[::-1]).judge(as_listed=True)[:5] == pytest.approx((1, 10, 1, 1, 1))


@pytest.mark.gpu
@pytest.mark.skipif(not tvm.cuda(0).exist, reason="needs an NVIDIA GPU")
def test_on_a_gpu_it_describes_the_card(tmp_path, monkeypatch):
    import torch

    few = list(probes.products(resolve_target("auto")))[:2]
    monkeypatch.setattr(probes, "products", lambda _: few)
    path = tmp_path / "card.toml"
    assert _cli.main(["calibrate", "-o", str(path)]) == 0
    found, known = resolve_target(path), torch.cuda.get_device_properties(0)
    assert (found.sms, found.l2_bytes) == (known.multi_processor_count, known.L2_cache_size)
    assert found.shared_bytes == known.shared_memory_per_block_optin
