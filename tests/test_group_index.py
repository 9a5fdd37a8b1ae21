"""Weights whose k are in any group, as in GPTQ with activation order."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import check_report
from operands import multiply, plain
from test_repack import on_device, on_host
from workloads import GPTQ, NF4, weight_only

import carver
from carver.analysis.match import match
from carver.intrinsics.catalogue import mma_of
from carver.schedules import repack

EVEN, UNEVEN = (replace(GPTQ, group=32, group_index=kind) for kind in (True, "uneven"))


@pytest.mark.parametrize(
    ("target", "weights", "m", "k"),
    [
        ("h100", EVEN, 5, 2100),
        ("h100", UNEVEN, 5, 1024),
        ("h100", UNEVEN, 70, 333),
        ("h100", replace(NF4, group_index="uneven"), 5, 256),
        ("a100", UNEVEN, 5, 200),
        ("b200", UNEVEN, 300, 200),
    ],
)
def test_it_is_exact_however_large_the_groups_are(check, target, weights, m, k):
    case = weight_only(weights)(m, 40, k)
    first = carver.hints(case.func, target, constants=case.constants)[0]
    check(case, target, hint=replace(first, prepass=True))


def test_tokens_with_group_scales_of_their_own(check):
    tokens = plain("float16", scale="float32", group=32, place="sum")
    check(multiply(tokens, EVEN, 5, 40, 128, out="float32"))


@pytest.mark.parametrize("run", [on_device, on_host])
@pytest.mark.parametrize("weights", [EVEN, UNEVEN])
def test_the_stored_order_is_a_stable_sort(run, weights):
    case = weight_only(weights)(1, 16, 150)
    plan, groups = repack.plan(match(case.func), mma_of("float16")), case.inputs[-1]
    *_, mixed, order, places = run(plan, case.inputs[1:])
    expected = np.argsort(groups, kind="stable")
    assert order[0].tolist() == [*(expected | groups[expected] << 16), *[0] * 42]
    assert places.view(np.uint16)[0].tolist() == [*np.argsort(expected), *range(150, 160)]
    assert bool(mixed) == (weights is UNEVEN)


@pytest.mark.parametrize("m", [16, 512])
def test_both_loops_fit_in_the_registers(m):
    case = weight_only(replace(GPTQ, group_index=True))(m, 4096, 14336)
    check_report(carver.compile(case.func, "h100", constants=case.constants))


def test_many_tokens_without_the_prepass_are_refused():
    case = weight_only(EVEN)(50, 40, 128)
    hints = carver.hints(case.func, "h100", constants=case.constants, top=99)
    hint = replace(next(each for each in hints if each.block_m > 8), prepass=False)
    with pytest.raises(carver.Unsupported, match="prepass=True"):
        carver.compile(case.func, "h100", constants=case.constants, hint=hint)
