"""The tuner's decisions, with real worker processes around a scripted compiler and GPU."""

import json
import runpy
from pathlib import Path

import pytest
import tvm
from tuning_fakes import forked, kill, wait_until

import carver
from carver import _api, _cli
from carver._examples import Example
from carver._tuning import candidates, run

EXAMPLE = Example(m=16, n=64, k=256, a="float16", b="uint4")
H100 = _api.resolve_target("h100")
OPTIONS = ["--m", "16", "--n", "64", "--k", "256", "--b", "uint4"]


def ranked(top):
    problem = EXAMPLE.problem()._with_constants(EXAMPLE.constants)
    return [candidate.hint for candidate in candidates.contests(problem, H100, top)[0].candidates]


def tune(script, us, target="auto", timeout=60, **entries):
    script.write(ranked(len(us)), us=us, **entries)
    return carver.tune(EXAMPLE.function(), target, constants=EXAMPLE.constants, top=len(us), timeout=timeout)


def statuses(result):
    return [trial.status for trial in result.trials]


def test_all_are_checked_then_timed_in_turns_and_the_close_ones_again(script):
    result = tune(script, [12, 10.4, 10, 10.6, 30], final_us={"1": 9.9})
    assert result.trials[0].hint == carver.hints(EXAMPLE.problem(), "h100", constants=EXAMPLE.constants, top=1)[0]
    stages = [json.loads(line)[0] for line in (script.folder / "log").read_text().splitlines()]
    assert stages == ["build"] * 5 + ["check"] * 5 + ["time"] * 15 + ["check"] * 3 + ["time"] * 21
    assert script.log("time") == [0, 1, 2, 3, 4, 4, 3, 2, 1, 0, 0, 1, 2, 3, 4, *[0, 1, 2, 2, 1, 0] * 3, 0, 1, 2]
    assert [trial.final_us for trial in result.trials] == [12, 9.9, 10, None, None]
    assert (result.hint, result.card, result.driver) == (ranked(5)[1], "NVIDIA H100 80GB HBM3", "1.2")

    (path,) = (script.folder / "store").iterdir()
    record = json.loads(path.read_text())
    assert (path, record["version"], record["card"], record["driver"]) == (result.path, 1, result.card, "1.2")
    assert record["choices"] == [{"most_tokens": None, "hint": result.hint.to_dict()}]
    assert [(trial["registers"], trial["spills"]) for trial in record["trials"]] == [(100 + i, i) for i in range(5)]


def test_candidates_with_the_same_code_are_timed_once(script):
    result = tune(script, [3, 2, 1, 1], code={"2": 0, "3": 1})
    assert statuses(result) == ["correct", "correct", "duplicate", "duplicate"]
    assert (set(script.log("check")), result.hint) == ({0, 1}, ranked(4)[1])


def test_a_wrong_candidate_is_never_timed(script, caplog):
    result = tune(script, [3, 1, 2], check={"1": "wrong"})
    assert (statuses(result), result.hint) == (["correct", "wrong", "correct"], ranked(3)[2])
    assert 1 not in script.log("time")
    assert "7 outputs are wrong" in caplog.text


@pytest.mark.parametrize("stage", ["build", "check", "time"])
@pytest.mark.parametrize(("fault", "note"), [("crash", "signal 9"), ("hang", "more than 3 s"), ("raise", "illegal")])
def test_a_fault_costs_one_candidate(script, stage, fault, note):
    tune(script, [1])  # The workers' parent starts, which may take longer than a hang does here.
    result = tune(script, [4, 1, 2, 3], timeout=3 if fault == "hang" else 60, **{stage: {"1": fault}})
    assert (statuses(result), result.hint) == (["correct", "failed", "correct", "correct"], ranked(4)[2])
    assert note in result.trials[1].note
    assert script.log(stage).count(1) == 1


def test_with_no_survivor_nothing_is_stored(script):
    with pytest.raises(carver.CarverError, match=r"no candidate ran correctly.*illegal address"):
        tune(script, [1, 2], check={"0": "raise", "1": "wrong"})
    assert not list((script.folder / "store").iterdir())


def test_a_killed_run_resumes(script, monkeypatch):
    monkeypatch.setattr(run, "BATCH", 2)  # The batches are 0 and 3, 1 and 4, 2 and 5.
    us = [9, 8, 7, 1, 5, 4]
    script.write([])
    with forked(lambda: tune(script, us, check={"2": "hang", "4": "crash"})) as process:
        wait_until(lambda: 2 in script.log("check"))
        wait_until(lambda: any(x.read_text().count('"status"') == 4 for x in script.folder.glob("store/*.unfinished")))
        kill(process)
    assert _api._tuned(EXAMPLE.problem()._with_constants(EXAMPLE.constants), H100) is None

    result = tune(script, us)
    assert script.log("check") == [2, 5, 0, 3]  # The last two are the finalists.
    assert ([trial.us for trial in result.trials], result.hint) == ([9, 8, 7, 1, None, 4], ranked(6)[3])
    assert list((script.folder / "store").iterdir()) == [result.path]


def test_another_process_and_another_card_are_warned_of(script, caplog):
    assert (tune(script, [1]).other_processes, caplog.text) == (0, "")
    assert tune(script, [1], "h200", card={"other_processes": 2}).other_processes == 2
    assert ["2 other processes" in x for x in caplog.messages] == [False, True]
    assert "target h200 what it times on a NVIDIA H100" in caplog.messages[0]
    with pytest.raises(carver.Unsupported, match=r"sm_80.*sm_90"):
        tune(script, [1], "a100")


def test_each_range_of_a_symbolic_count_gets_its_own_winner(script):
    example = Example(m=None, n=32, k=64, a="float16", b="float16")
    contests = candidates.contests(example.problem(), H100, 2)
    hints = list(dict.fromkeys(candidate.hint for contest in contests for candidate in contest.candidates))
    script.write(hints, us=list(range(len(hints), 0, -1)))
    result = carver.tune(example.function(), top=2)
    last = [max(contest.candidates, key=lambda x: hints.index(x.hint)) for contest in contests]
    assert [limit for limit, _ in last] == [16, 64, 128, 512, None]
    assert _api.dispatch_for(example.problem(), H100) == last == [(x.most_tokens, x.hint) for x in result.winners]


def test_the_command(script, capsys):
    script.write(ranked(3), us=[3, 1, 2])
    assert _cli.main(["tune", *OPTIONS, "--top", "3"]) == 0
    card, _, *rows, stored = capsys.readouterr().out.splitlines()
    assert [row.split()[-3:] for row in rows] == [
        ["3.00", "3.00", "correct"],
        ["1.00", "1.00", "chosen"],
        ["2.00", "-", "correct"],
    ]
    assert ("H100" in card, Path(stored.removeprefix("stored in ")).exists()) == (True, True)
    assert _cli.main(["tune", *OPTIONS, "--top", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [ranked(3)[1].to_dict()]
    assert _cli.main(["explain", *OPTIONS, "--target", "h100"]) == 0
    assert "This problem was tuned" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "top must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"dry_run": 1}, "True or False"),
        ({"constants": ["q"]}, "Did you mean 'Q'"),
        ({"key": "h100"}, "give the tracker too"),
        ({"tracker": "127.0.0.1", "key": "h100"}, "HOST:PORT"),
        ({"tracker": "127.0.0.1:9190"}, "needs its servers' key"),
        ({"target": "mi300x"}, "only NVIDIA"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(carver.CarverError, match=message):
        carver.tune(EXAMPLE.function(), **options)


@pytest.mark.skipif(tvm.cuda(0).exist, reason="there is a GPU")
def test_with_no_gpu_the_error_has_the_remedy():
    with pytest.raises(carver.Unavailable, match=r"no NVIDIA GPU.*tracker.*dry run"):
        carver.tune(EXAMPLE.function(), "h100")


def test_the_tutorial(capsys):
    """With no GPU this is a dry run, with the real compiler and the emulator."""
    runpy.run_path(str(Path(__file__).parents[1] / "tutorials" / "08_tuning.py"), run_name="__main__")
    assert "exact" in capsys.readouterr().out
