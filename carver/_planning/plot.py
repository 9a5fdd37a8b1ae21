"""A picture of the roofline, with the candidates under it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carver._config import SCALAR
from carver._files import write
from carver._rounding import ceil_div
from carver.errors import InvalidArgument, Unavailable, Unsupported
from carver.formats import _type_bits
from carver.hint import Hint
from carver.policy import cost, rivals, search
from carver.policy.rivals import Candidate, Roofline
from carver.problem import Problem
from carver.targets import Target

_FORMATS = (".png", ".svg", ".pdf")
_SHOWN = 10
_CHOSEN, _ROOF = "tab:red", "0.25"
_COLOURS = ("tab:blue", "tab:green", "tab:purple")


def draw(path: Path, problem: Problem, target: Target, compiler: str | None) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidArgument(f"--plot takes a file that ends in {', '.join(_FORMATS)}; got {path}")
    figure(problem, target, compiler).savefig(data := io.BytesIO(), format=path.suffix.lower()[1:], dpi=130)
    write(path, data.getvalue())


def figure(problem: Problem, target: Target, compiler: str | None) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Unavailable('--plot needs matplotlib; run pip install ".[plot]" in a checkout of carver') from None
    tokens = search.TYPICAL_EXTENT
    if compiler:
        candidates = rivals.for_compiler(problem, target, compiler)
    elif (hint := search.rank(problem, target, 1)[0]).instruction == SCALAR:
        raise Unsupported("no matrix instruction serves this problem, so there are no candidates to plot")
    else:
        candidates = rivals.for_carver(problem, target, hint, tokens)
    # The best of each family is shown, however slow it is.
    leaders = list({each.family: each for each in reversed(candidates)}.values())
    others = [each for each in candidates if each not in leaders][: _SHOWN - len(leaders)]
    shown = [each for each in candidates if each in leaders or each in others]
    families = list(dict.fromkeys(each.family for each in shown))
    colours = [_CHOSEN, *(_COLOURS[families.index(each.family) % len(_COLOURS)] for each in shown[1:])]

    roof = rivals.roofline(problem, target, shown[0].hint, tokens)
    picture = Figure(figsize=(13, 5.5), layout="constrained")
    left, right = picture.subplots(1, 2, width_ratios=(6, 5))
    where = f"{target.name}{f', for {compiler}' if compiler else ''}{f', at {tokens} tokens' * (problem.m is None)}"
    picture.suptitle(f"{problem}\nPredictions on {where}".replace("$", r"\$"), fontsize=10)
    _roofs(left, roof, target, [roof.flops / _fetched(problem, each.hint, tokens) for each in shown], shown, colours)
    _times(right, roof, shown, colours)
    return picture


def _fetched(problem: Problem, hint: Hint, tokens: int) -> float:
    """Return the bytes that cross the L2: each operand once for each tile along the other, and the output."""
    m, n, k = problem._extents(tokens)
    rows = (problem.batch or 1) * m * ceil_div(n, hint.block_n), n * cost.tiles_along_m(problem, m, hint.block_m)
    bits = sum(count * cost._stored_bits(side) for count, side in zip(rows, (problem.a, problem.b), strict=True))
    return k * bits / 8 + (problem.batch or 1) * m * n * _type_bits(problem.out_dtype) / 8


def _roofs(
    axes: Any, roof: Roofline, target: Target, xs: Sequence[float], shown: Sequence[Candidate], colours: Sequence[str]
) -> None:
    peak, intensity = roof.flops_per_us / 1e6, roof.flops / roof.bytes
    memory, cache = roof.bytes_per_us / 1e6, target.sms * target.l2_bytes_per_clock * target.clock_ghz / 1e3
    low, high = min(*xs, peak / cache, intensity) / 3, max(*xs, peak / memory, intensity) * 3
    for name, rate, style in (("memory", memory, "-"), ("L2", cache, "--")):
        axes.plot(
            [low, peak / rate, high], [low * rate, peak, peak], style, color=_ROOF, label=f"{name}, {rate:.1f} TB/s"
        )
    axes.annotate(f"{peak:.0f} TFLOP/s", (high, peak), (-4, 4), textcoords="offset points", ha="right")
    best = roof.flops / roof.us / 1e6
    limit = "the problem's limit, with each byte moved once"
    axes.plot([max(low, best / cache), intensity], [best, best], ":D", markevery=[1], color=_ROOF, label=limit)
    ys = [roof.flops / each.estimate.us / 1e6 for each in shown]
    for index, (x, y, each, colour) in enumerate(zip(xs, ys, shown, colours, strict=True)):
        label = "chosen" if not index else each.family if colour not in colours[:index] else None
        axes.plot(
            [x], [y], "o" if index else "*", color=colour, label=label, ms=6 if index else 15, zorder=4 - bool(index)
        )
    axes.set(xscale="log", yscale="log", xlim=(low, high), ylim=(min(ys) / 4, peak * 1.6), ylabel="TFLOP/s")
    axes.set_xlabel("flops a byte; for a candidate, of those that its tiles fetch")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", fontsize=9)


def _times(axes: Any, roof: Roofline, shown: Sequence[Candidate], colours: Sequence[str]) -> None:
    hints, times = [each.hint for each in shown], [each.estimate.us for each in shown]
    names = [f"{each.family} {x.block_m} x {x.block_n} x {x.block_k}" for each, x in zip(shown, hints, strict=True)]
    bars = axes.barh(names, times, color=colours)
    axes.bar_label(bars, [f"{each.estimate.us:.1f}, {each.bound}" for each in shown], padding=3, fontsize=9)
    axes.axvline(roof.us, color=_ROOF, label=f"the roofline, {roof.us:.1f} us")
    axes.set(xlim=(0, 1.45 * max(times)), xlabel="predicted us, and the largest cost")
    axes.set_ylim(len(shown) - 0.4, -1.4)
    axes.legend(loc="upper right", fontsize=9, frameon=False)
