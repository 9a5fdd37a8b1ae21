"""Stand-ins for the tuner's compiler and GPU. They run in its workers, so a test directs them through a file."""

import json
import multiprocessing
import os
import signal
import socket
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import tvm

import carver
from carver import _api
from carver._compiled import Signature
from carver._config import config_of
from carver._tuning import bench, candidates, workers
from carver.hint import Hint
from carver.policy import cost
from carver.schedules import program, repack


class Script:
    """Candidates are named by their place in the policy's order. A fault is "crash", "hang", "raise" or "wrong"."""

    def __init__(self):
        self.folder = Path(os.environ["TUNING_SCRIPT"])

    def write(self, hints, **entries):
        (self.folder / "log").write_text("")
        (self.folder / "script").write_text(json.dumps({"hints": [hint.to_dict() for hint in hints], **entries}))

    def get(self, name, default):
        return json.loads((self.folder / "script").read_text()).get(name, default)

    def place_of(self, hint):
        return list(map(Hint.from_dict, self.get("hints", []))).index(hint)

    def step(self, stage, place):
        """Log a step, and meet the fault that the script has for it."""
        with (self.folder / "log").open("a") as log:
            log.write(json.dumps([stage, place, os.environ.get("TUNING_SERVER", "")]) + "\n")
        fault = self.get(stage, {}).get(str(place))
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        if fault == "raise":
            raise RuntimeError("an illegal address")
        return fault

    def log(self, stage, server=None):
        lines = map(json.loads, (self.folder / "log").read_text().splitlines())
        return [place for name, place, where in lines if name == stage and server in (None, where)]


class Builder:
    """Compiles nothing."""

    def __init__(self):
        self.script = Script()

    def build(self, request, candidate):
        self.script.step("build", place := self.script.place_of(candidate.hint))
        code = self.script.get("code", {}).get(str(place), place)
        return {"code": code, "registers": 100 + place, "spills": place, "place": place}


class Bench:
    """A GPU on which a candidate takes its `us`, and from its fourth timing on its `final_us`."""

    def __init__(self):
        self.script, self.timings = Script(), Counter()

    def describe(self, tuner):
        card = {"product": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sms": 132, "driver": "1.2", "other_processes": 0}
        return card | {"id": os.environ.get("TUNING_SERVER", "0")} | self.script.get("card", {})

    def prepare(self, func, cases):
        self.places = {}

    def check(self, number, candidate):
        self.places[number] = candidate["place"]
        return "7 outputs are wrong" if self.script.step("check", candidate["place"]) else None

    def time(self, number):
        self.script.step("time", place := self.places[number])
        self.timings[place] += 1
        final = self.script.get("final_us", {}) if self.timings[place] > 3 else {}
        return float(final.get(str(place), self.script.get("us", [])[place]))


class Scheduler(Builder):
    """Runs the templates, which is all that the emulator needs."""

    def build(self, request, candidate):
        code = scheduled(tvm.ir.load_json(request.func), request.constants, candidate.hint, request.target)
        return super().build(request, candidate) | code


def scheduled(func, constants, hint=None, target="h100"):
    row = _api.resolve_target(target)
    found = _api.match_for(func, row, constants, False)
    built = program.build(found, [(None, hint or carver.hints(found.problem, row, top=1)[0])], row)
    return {
        "signature": Signature.of(built).to_record(list(func.params)),
        "main": candidates.for_emulator(built.func, row),
        "repack": built.repack and candidates.for_emulator(repack.on_device(built.repack, row), row),
    }


class CheckingBench(Bench):
    """The same, but it runs each candidate in the emulator. The server "doomed" stalls when it is to time one."""

    def prepare(self, func, cases):
        super().prepare(func, cases)
        self.script.step("prepared", 0)
        self.emulator = bench.EmulatedBench()
        self.emulator.prepare(func, cases)

    def check(self, number, candidate):
        wait_until(lambda: self.script.log("prepared", "doomed") or not self.script.get("doom", False))
        return super().check(number, candidate) or self.emulator.check(number, candidate)

    def time(self, number):
        us = super().time(number)
        if os.environ.get("TUNING_SERVER") == "doomed":
            time.sleep(600)
        return us


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def forked(function, *arguments):
    """Run a function in a process group of its own. A fork saves the seconds that importing TVM takes."""

    def start():
        os.setsid()
        workers.fork_from_here()
        function(*arguments)

    (process := multiprocessing.get_context("fork").Process(target=start)).start()
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


@contextmanager
def tracker():
    """Yield the address of TVM's tracker, and a function that returns its servers' keys."""
    from tvm.rpc.tracker import PopenTrackerServerState

    port = free_port()
    with forked(lambda: PopenTrackerServerState("127.0.0.1", port, port + 1, silent=True).thread.join()):
        wait_until(lambda: answers(port))
        session = tvm.rpc.connect_tracker("127.0.0.1", port)
        yield f"127.0.0.1:{port}", lambda: [server["key"] for server in session.summary()["server_info"]]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def planted_card(target):
    """A card of the same sizes, with a slower launch, half the tensor cores' rate and a slower memory latency."""
    constants = replace(target.constants, launch_us=4, dependent_launch_us=3, memory_latency=1500)
    return replace(target, matrix_macs_per_clock=1024, constants=constants)


class ModelBuilder:
    """For a calibration: a kernel is the time that the model gives it on the planted card."""

    def build(self, request, candidate):
        problem = candidates.matched(request).problem
        return {"us": cost.estimate(config_of(problem, candidate.hint, planted_card(request.target)), 1).us}


class ModelBench(Bench):
    def survey(self):
        return {"clock_ghz": 1.755, "l2_bytes": 50 << 20, "shared_bytes": 227 << 10, "memory_gb_per_s": 1850}

    def check(self, number, candidate):
        self.places[number] = candidate["us"]
        return "7 outputs are wrong" if number < self.script.get("wrong", 0) else None

    def time(self, number):
        return self.places[number]
