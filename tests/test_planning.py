"""Plans, schemas, named formats and explanations, through the command line."""

import json
import os
import re
import sys
from dataclasses import fields
from pathlib import Path

import jsonschema
import ml_dtypes
import numpy as np
import pytest
import tvm
from example_inputs import inputs_of

import carver
from carver import targets
from carver._cli import main
from carver._examples import Example, _value
from carver._planning import plot
from carver.formats import _storage

SAMPLES = Path(__file__).parent / "planning"
LLAMA = ["hints", "--model", str(SAMPLES / "llama.json"), "--target", "h100"]
DOWN = ["--n", "4096", "--k", "14336", "--target", "h100"]


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as exit:
            assert exit.code == status
        return capsys.readouterr()

    return run


@pytest.fixture
def validator(run):
    def validator(name):
        jsonschema.Draft202012Validator.check_schema(schema := json.loads(run("schema", name).out))
        return jsonschema.Draft202012Validator(schema)

    return validator


def test_a_plan_has_the_hints_of_each_shape_alone_and_fits_its_schema(run, validator):
    plan = json.loads(run(*LLAMA, "--m", "1,16", "--top", "2", "--json").out)
    validator("plan").validate(plan)
    alone = json.loads(run("hints", "--m", "16", *DOWN, "--b", "uint4b8", "--top", "2", "--json").out)
    validator("hints").validate(alone)
    assert [x["hints"] for x in plan["shapes"] if (x["name"], x["m"]) == ("down_proj", 16)] == [alone]
    *layers, head = (x["hints"][0]["predicted_us"] for x in plan["shapes"] if x["m"] == 1)
    assert plan["totals"][0] == {"tokens": 1, "predicted_us": pytest.approx(32 * sum(layers) + head)}


def test_a_plan_is_a_file_of_shapes(run, tmp_path):
    first = run("hints", "--model", SAMPLES / "gpt_oss.json", "--m", "4", "any", "--target", "a100", "--json").out
    (tmp_path / "plan.json").write_text(first)
    second = run("hints", "--shapes", tmp_path / "plan.json", "--target", "a100", "--json").out
    assert json.loads(second)["shapes"] == [shape | {"tokens": None} for shape in json.loads(first)["shapes"]]


def test_a_plan_as_a_table(run):
    printed = run("hints", "--shapes", SAMPLES / "shapes.csv", "--target", SAMPLES / "gpu.toml")
    header, *rows = (line.split() for line in printed.out.splitlines())
    assert header[:7] == ["name", "m", "n", "k", "a", "b", "instruction"]
    assert (len(rows), rows[1][:6], printed.err) == (4, ["down", "128", "4096", "14336", "bfloat16", "mxfp4"], "")


def test_a_shape_that_cannot_be_served_does_not_lose_the_others(run, validator, tmp_path):
    (path := tmp_path / "shapes.csv").write_text("name,m,n,k\nhuge,1000000,1000000,64\nsmall,1,64,64\n")
    printed = run("hints", "--shapes", path, "--target", "h100", "--json", status=1)
    validator("plan").validate(plan := json.loads(printed.out))
    assert [(len(x["hints"]), "error" in x) for x in plan["shapes"]] == [(0, True), (1, False)]
    assert "no hint for huge: the product has 1000000000000 elements" in printed.err
    assert run("hints", "--shapes", path, "--target", "h100", status=1).out.splitlines()[1].endswith(" -")


def test_a_terminal_gets_a_progress_bar_on_stderr(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    printed = run(*LLAMA, "--m", "1", "--json")
    assert ("0/5" in printed.err, len(json.loads(printed.out)["shapes"])) == (True, 5)


def test_a_terminal_with_no_size_gets_one_too(run, monkeypatch):
    screen, terminal = os.openpty()
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        run(*LLAMA, "--m", "1")
    with open(screen, "rb", buffering=0) as shown:
        assert b"0/5" in shown.read(4096)


def test_the_schema_and_the_reader_of_hints_agree(validator):
    hint, schema = carver.hints(Example(m=16, n=64, k=64, a="half", b="half").problem(), "h100")[0], validator("hint")
    keys, good = ["version", *(field.name for field in fields(carver.Hint))], hint.to_dict()
    records = [good | {key: value} for key in (*keys, "extra") for value in (-1, 0, 2, 2.5, 2**21, "tma", None, False)]
    for record in [*records, *({k: v for k, v in good.items() if k != key} for key in keys)]:
        try:
            is_read = bool(carver.Hint.from_dict(record))
        except carver.InvalidArgument:
            is_read = False
        assert schema.is_valid(record) == is_read, record


@pytest.mark.parametrize("compiler", ["tilelang", "triton"])
def test_hints_for_another_compiler(run, compiler):
    problem = Example(m=16, n=4096, k=14336, a="float16", b="float16").problem()
    expected = carver.hints(problem, "h100", compiler=compiler)
    printed = json.loads(run("hints", "--m", "16", *DOWN, "--for", compiler.title(), "--json").out)
    assert printed == [hint.to_dict() for hint in expected]
    plan = json.loads(run("hints", "--m", "16,32", *DOWN, "--for", compiler, "--top", "8", "--json").out)
    assert (plan["compiler"], plan["shapes"][0]["hints"]) == (compiler, printed)
    text = run("explain", "--m", "16", *DOWN, "--for", compiler).out
    assert all(words in text for words in (f"for {compiler}", "split-K", "bound by", "the next tiles"))


@pytest.mark.parametrize("target", [row.name for row in targets._TARGETS])
def test_every_target_has_a_matrix_instruction_for_every_format(run, tmp_path, target):
    pairs = ["fp16,fp16", "fp16,awq", "bf16,nf4", "bf16,mxfp4", "nvfp4,nvfp4", "fp8_block,fp8_block"]
    (path := tmp_path / "shapes.csv").write_text("\n".join(["a,b,n,k", *(f"{pair},256,256" for pair in pairs)]))
    plan = json.loads(run("hints", "--shapes", path, "--m", "8", "--target", target, "--json").out)
    families = [shape["hints"][0]["instruction"].partition("_")[0] for shape in plan["shapes"]]
    assert (len(families), set(families) - {"mma", "wgmma", "tcgen05", "mfma", "wmma"}) == (6, set())


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        ("MXFP4 mx-fp4 MX_FP4 mxfp4_g32", "mxfp4"),
        ("fp8_block FP8-Block block-scaled-fp8 fp8_blockwise e4m3_128x128", "e4m3_128x128"),
        ("torch.bfloat16 BF16 BFloat16", "bfloat16"),
        ("FP8 fp8-e4m3 float8_e4m3fn Float8E4M3FN", "e4m3"),
        ("GPTQ W4A16 uint4b8", "uint4b8_g128"),
        ("AWQ uint4-zp", "uint4_zp_g128"),
        ("NF4 bnb-nf4", "nf4_g64"),
    ],
)
def test_spellings(spellings, name):
    assert {_storage(spelling) for spelling in spellings.split()} == {_storage(name)}
    assert str(_storage(name)) == name


@pytest.mark.parametrize("k", [512, 200])
@pytest.mark.parametrize(
    "pair",
    [
        "fp16,awq",
        "fp16,gptq_actorder",
        "fp16,int8_g64",
        "bf16,nf4",
        "fp16,mxfp4",
        "bf16,mxfp4",
        "bf16,nvfp4",
        "fp16,mxfp8",
        "bf16,fp8_block",
        "fp8_block,fp8_block",
        "fp8_block_e8m0,fp8_block_e8m0",
        "mxfp8,mxfp4",
        "nvfp4,nvfp4",
        "int8,int4",
        "fp8,int4_channel",
    ],
)
def test_a_named_format_is_planned_as_analysis_would_read_it(pair, k):
    a, b = pair.split(",")
    example = Example(m=5, n=256, k=k, a=a, b=b)
    assert example.problem() == carver.analyze(example.function())


def test_e2m1_has_its_published_values():
    codes = np.arange(16, dtype=np.uint8)
    values = _value(_storage("mxfp4"), codes.astype(np.int16), np.float64)
    np.testing.assert_array_equal(values, codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64))


@pytest.mark.parametrize("b", ["awq_actorder_g32", "nf4", "mxfp4"])
def test_a_named_formats_function_computes_its_product(b):
    example = Example(m=3, n=32, k=128, a="fp16", b=b)
    a, constants, weights = inputs_of(example, 3, np.random.default_rng(0))
    tensors = [tvm.runtime.tensor(array) for array in (a, *constants, np.full((3, 32), np.nan, np.float16))]
    tvm.compile(example.function(), "llvm")(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), (a.astype(float) @ weights.T).astype(np.float16))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hint"], "Did you mean 'hints'"),
        ([*LLAMA, "--for", "tritn"], "Did you mean 'triton'"),
        ([*LLAMA, "--jsno"], "Did you mean '--json'"),
        ([*LLAMA, "--b", "MXPF4"], "Did you mean 'mxfp4'"),
        ([*LLAMA, "--b", "fp4"], "choose mxfp4 or nvfp4"),
        ([*LLAMA, "--b", "nvfp4", "--group", "64"], "one scale for each 16"),
        ([*LLAMA, "--target", "MI300"], "Did you mean 'mi300x'"),
        ([*LLAMA, "--m", "4,096"], "a comma parts two counts"),
        ([*LLAMA, "--n", "8"], "leave out --n and --k"),
        ([*LLAMA, "--a", "int8", "--b", "awq"], "no instruction pairs int8 tokens with uint4_zp_g128"),
        (["hints", "--m", "1", *DOWN, "--tp", "2"], "need --model"),
        (["hints", "--model", "no/such"], "cannot read no/such: there is no such file; carver downloads nothing"),
        (["explain", "--model", "config.json"], "--model is for carver hints"),
        (["explain", "--m", "1,2", *DOWN], "--m takes at most 1"),
        (["explain", "--m", "1", *DOWN, "--plot", "roofline.txt"], "ends in .png, .svg, .pdf"),
    ],
)
def test_a_wrong_command_gets_its_remedy(run, arguments, message):
    assert message in run(*arguments, status=2).err


@pytest.mark.parametrize(
    ("m", "bound", "floor_us"),
    [(1, "memory", 2 * 4096 * 14336 / 3e6), (8192, "tensor cores", 2 * 8192 * 4096 * 14336 / 989.4e6)],
)
def test_explain_names_the_bound_and_the_losers(run, m, bound, floor_us):
    text = run("explain", "--m", m, *DOWN).out
    assert f"bound by {bound}" in text
    assert float(re.search(r"the roofline is ([\d.]+) us", text)[1]) == pytest.approx(floor_us, rel=0.01)
    chosen, *losers = (float(us) for us in re.findall(r"predicted (?:at )?([\d.]+) us", text))
    assert len(losers) >= 3
    assert min(losers) >= 0.99 * chosen
    assert all(float(theirs) >= float(ours) for theirs, ours in re.findall(r"([\d.]+) us against ([\d.]+\d)", text))


def test_the_plot_has_the_first_hint_under_the_roof(run, tmp_path):
    problem = Example(m=512, n=4096, k=14336, a="float16", b="float16").problem()
    hint, (roofline, _) = carver.hints(problem, "h100")[0], plot.figure(problem, targets._by_name("h100"), None).axes
    (chosen,) = (line for line in roofline.lines if line.get_label() == "chosen")
    assert chosen.get_ydata()[0] == pytest.approx(2 * 512 * 4096 * 14336 / hint.predicted_us / 1e6, rel=1e-3)
    assert max(y for line in roofline.lines for y in line.get_ydata()) == pytest.approx(989.4, rel=1e-3)
    run("explain", "--m", "512", *DOWN, "--plot", tmp_path / "roofline.PNG")
    assert (tmp_path / "roofline.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_names_the_extra(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert '".[plot]"' in run("explain", "--m", "1", *DOWN, "--plot", tmp_path / "a.svg", status=2).err
