import json
import subprocess
import sys
from pathlib import Path

import pytest
import tvm

import carver
from carver import _environment
from carver._cli import main
from carver._examples import Example

PROBLEM = ["--m", "16", "--n", "4096", "--k", "14336", "--a", "FP16", "--b", "uint4", "--group", "128"]
MODEL = str(Path(__file__).parent / "planning" / "llama.json")
H100 = [*PROBLEM, "--target", "h100"]


def test_hints_as_json_are_those_of_the_function(capsys):
    assert main(["hints", *H100, "--top", "3", "--json"]) == 0
    func = Example(m=16, n=4096, k=14336, a="float16", b="uint4").function()
    printed = [carver.Hint.from_dict(record) for record in json.loads(capsys.readouterr().out)]
    assert printed == carver.hints(func, "h100", constants=("Q", "S"), top=3)


def test_hints_as_a_table(capsys):
    main(["Hints", "--M", "512", "--n", "4096", "--k", "4096", "--a", "bf16", "--target", "a100"])
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[:4] == ["instruction", "block_m", "block_n", "block_k"]
    assert [row.split()[0] for row in rows] == ["mma_m16n8k16_bf16"] * 8


def test_compile_takes_the_file_that_hints_wrote(tmp_path, capsys):
    main(["hints", *H100, "--json"])
    hints = json.loads(capsys.readouterr().out)
    (tmp_path / "hints.json").write_text(json.dumps([hints[0] | {"stages": 2}]))
    assert main(["compile", *H100, "--hint", str(tmp_path / "hints.json"), "-o", str(tmp_path / "k.cubin")]) == 0
    assert (tmp_path / "k.cubin").read_bytes().startswith(b"\x7fELF")
    header, row = (line.split() for line in capsys.readouterr().out.splitlines()[:2])
    assert row[header.index("stages")] == "2"


def test_a_failed_compile_leaves_the_output_as_it_was(tmp_path):
    (tmp_path / "hint.json").write_text("{")
    (output := tmp_path / "k.ptx").write_text("mine")
    assert main(["compile", *H100, "--hint", str(tmp_path / "hint.json"), "-o", str(output)]) == 2
    assert output.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hints", *PROBLEM, "--target", "h1000"], "Did you mean 'h100'"),
        (["hints", *H100, "--b", "unit4"], "Did you mean 'uint4'"),
        (["explain", *H100, "--a", "uint4"], "codes are for B"),
        (["compile", *H100, "--hint", "missing.json"], "cannot read missing.json"),
        (["hints", "--model", "~no such user", "--target", "h100"], "there is no such file"),
        (["hints", *H100, "--b", "int4_g64_g32"], "names two groups"),
    ],
)
def test_a_wrong_option_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(tvm.cuda(0).exist, reason="needs a machine with no GPU")
@pytest.mark.parametrize("arguments", [["bench", *H100], ["hints", *PROBLEM]])
def test_a_missing_gpu_is_named(capsys, arguments):
    assert main(arguments) == 2
    assert "no NVIDIA GPU is usable" in capsys.readouterr().err


def test_bench_gives_each_hint_its_own_time_or_says_which_is_wrong(script, capsys):
    example = Example(m=16, n=256, k=256, a="fp8_block", b="fp8_block")
    hints = carver.hints(example.problem(), "h100", constants=example.constants, top=10)
    command = ["bench", "--m", "16", "--n", "256", "--k", "256", "--a", "fp8_block", "--top", "10", "--target"]
    script.write(hints, us=list(range(20, 10, -1)))
    assert main([*command, "h100"]) == 0
    title, header, *rows = capsys.readouterr().out.splitlines()
    assert title.startswith("NVIDIA H100 80GB HBM3: exact")
    assert [float(row.split()[-2]) for row in rows] == list(range(20, 10, -1))
    assert header.split()[-2] == "measured_us"

    script.write(hints, us=[1] * 10, check={"9": "wrong"})
    assert [main([*command, target]) for target in ("h100", "b200")] == [2, 2]
    wrong, other = capsys.readouterr().err.splitlines()
    assert f"{hints[9]} has no time: 7 outputs are wrong" in wrong
    assert "the target is b200 (sm_100a) and the GPU that measures is a NVIDIA H100" in other


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [[], ["--no-repack"], ["--a", "bf16", "--b", "bf16"], ["--a", "fp8_block", "--b", "fp8_block"]],
)
def test_bench(capsys, options):
    assert main(["bench", "--m", "16", "--n", "1024", "--k", "1024", "--b", "int4", "--top", "2", *options]) == 0
    title, header, *rows = capsys.readouterr().out.splitlines()
    assert "exact" in title
    assert [float(row.split()[header.split().index("measured_us")]) > 0 for row in rows] == [True, True]


def test_planning_imports_no_third_party_package():
    script = (
        "import sys; before = set(sys.modules); from carver._cli import main; "
        f"main({['explain', *H100]}); main({['hints', '--model', MODEL, '--m', '1', '--target', 'h100']}); "
        "print(sorted({name.split('.')[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-1] == "['carver']"


def test_an_ffi_that_would_segfault_is_refused(monkeypatch):
    monkeypatch.setattr(_environment.metadata, "version", lambda name: "0.1.16")
    _environment.require_tvm.cache_clear()
    with pytest.raises(carver.Unavailable, match=r"pip install apache-tvm-ffi==0\.1\.14\.post1"):
        carver.analyze(None)
