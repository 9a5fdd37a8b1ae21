"""Tuning through TVM's real tracker and servers, all on 127.0.0.1."""

import logging
import os
import threading
from contextlib import ExitStack

import pytest
import tuning_fakes
import tvm
from tuning_fakes import forked, free_port, kill, wait_until
from tvm.rpc.server import PopenRPCServerState

import carver
from carver import _api, _cli
from carver._examples import Example
from carver._tuning import candidates, remote

EXAMPLE = Example(m=8, n=32, k=128, a="float16", b="float16")
HINTS = [x.hint for x in candidates.contests(EXAMPLE.problem(), _api.resolve_target("h100"), 4)[0].candidates]


@pytest.fixture
def farm(script):
    """Yield a function that starts a tracker with these servers, and returns its address and their processes."""

    def serve(name, address):
        os.environ["TUNING_SERVER"] = name
        logging.getLogger("carver").addHandler(logging.FileHandler(script.folder / "warnings"))
        if name == "stock":
            PopenRPCServerState(
                "127.0.0.1", free_port(), 65535, False, remote.address_of(address), "h100"
            ).thread.join()
        _cli.main(["serve", "--tracker", address, "--key", "h100", "--host", "127.0.0.1", "--port", str(free_port())])

    def start(*names):
        address, keys = stack.enter_context(tuning_fakes.tracker())
        servers = {name: stack.enter_context(forked(serve, name, address)) for name in names}
        wait_until(lambda: len(keys()) == len(names))
        return address, servers

    with ExitStack() as stack:
        yield start


def tune(address, key="h100", **options):
    return carver.tune(EXAMPLE.function(), top=4, tracker=address, key=key, **options)


def kill_when_it_times(script, process):
    threading.Thread(target=lambda: (wait_until(lambda: script.log("time", "doomed")), kill(process))).start()


def test_a_server_that_is_killed_midway_costs_no_candidate(script, farm, monkeypatch, caplog):
    monkeypatch.setattr(candidates, "BUILDER", "tuning_fakes:Scheduler")
    monkeypatch.setitem(remote.BENCHES, False, "tuning_fakes:CheckingBench")
    script.write(HINTS, us=[4, 3, 1, 2], doom=True)
    address, servers = farm("doomed", "sound")
    kill_when_it_times(script, servers["doomed"])
    result = tune(address)
    assert len(script.log("check", "doomed")) == 2
    assert [(trial.status, trial.us, trial.gpu) for trial in result.trials] == [
        ("correct", us, "sound") for us in (4, 3, 1, 2)
    ]
    assert "lost a server" in caplog.text
    assert carver.hints(EXAMPLE.problem(), "h100", top=1) != [result.hint] == [HINTS[2]]
    assert _api.dispatch_for(EXAMPLE.problem(), _api.resolve_target("h100")) == [(None, HINTS[2])]


def test_a_candidate_that_crashes_or_hangs_leaves_its_server_serving(script, farm, caplog):
    script.write(HINTS, us=[4, 1, 2, 3], check={"1": "crash"}, time={"2": "hang"})
    address, _ = farm("only")
    notes = [trial.note for trial in tune(address, timeout=4).trials]
    assert notes == ["", "its process ended with signal 9 (Killed)", "it took more than 4 s", ""]
    script.write(HINTS, us=[4, 1, 2, 3])
    assert (tune(address).hint, caplog.text, (script.folder / "warnings").read_text()) == (HINTS[1], "", "")


@pytest.mark.skipif(tvm.cuda(0).exist, reason="there is a GPU")
def test_a_server_with_no_gpu_says_so_and_serves_dry_runs(script, farm, monkeypatch):
    monkeypatch.setattr(candidates, "BUILDER", "tuning_fakes:Scheduler")
    monkeypatch.setitem(remote.BENCHES, False, "carver._tuning.bench:Bench")
    script.write(HINTS)
    address, _ = farm("only")
    assert "only dry runs here: no NVIDIA GPU is usable" in (script.folder / "warnings").read_text()
    assert [trial.status for trial in tune(address, target="h100", dry_run=True).trials] == ["correct"] * 4


def test_with_the_last_server_lost_the_run_ends(script, farm):
    script.write(HINTS, us=[4, 3, 1, 2], time={"0": "hang"})
    address, servers = farm("doomed")
    kill_when_it_times(script, servers["doomed"])
    with pytest.raises(carver.Unavailable, match="no server is to be had"):
        tune(address)


def test_what_is_missing_is_named(farm):
    with pytest.raises(carver.Unavailable, match=r"no tracker answers.*rpc_tracker"):
        tune(f"127.0.0.1:{free_port()}")
    address, _ = farm("stock")
    with pytest.raises(carver.Unavailable, match="no server with the key 'h200'; its keys are h100"):
        tune(address, "h200")
    with pytest.raises(carver.Unavailable, match="start it with carver serve"):
        tune(address)
