"""The options of the `carver` command."""

import argparse
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from carver._planning.schemas import SCHEMAS
from carver._tuning.api import TIMEOUT, TOP
from carver.errors import InvalidArgument, _nearest, _one_of, _unknown
from carver.policy.compilers import COMPILERS
from carver.problem import _LARGEST_EXTENT

MODEL_TOKENS = (1, 16, 128, 4096)
MOST_TOKEN_COUNTS = 256
_COMMANDS = {
    "hints": "rank tile configs, for one matmul or for many",
    "explain": "say what is chosen and why",
    "compile": "build machine code; needs no GPU",
    "bench": "check and time on the attached GPU",
    "tune": "time the best hints on a GPU, and store the fastest for compile",
    "calibrate": "measure the attached GPU, and describe it as a file for --target",
    "serve": "lend this machine's GPU to tune, through TVM's RPC tracker",
    "schema": "print the JSON Schema of what hints --json writes",
}


def parse(argv: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="carver", description="Plan, build and time quantized matmul kernels.")
    choices = parser.add_subparsers(dest="command", required=True, metavar=f"{{{','.join(_COMMANDS)}}}")
    commands = {name: choices.add_parser(name, help=text, allow_abbrev=False) for name, text in _COMMANDS.items()}
    for name in ("hints", "explain", "compile", "bench", "tune"):
        _add_problem(commands[name], planning=name in ("hints", "explain"), many=name == "hints")
    _add_many(commands["hints"])
    commands["hints"].add_argument("--top", type=_count, help="how many (default: 8, or 1 for each of many)")
    commands["hints"].add_argument("--json", action="store_true", help="print JSON: a list of hints, or a plan of many")
    commands["explain"].add_argument("--plot", type=Path, metavar="FILE", help="draw the roofline: .png, .svg or .pdf")
    commands["compile"].add_argument("--emit", **_choice("output", ("source", "ptx", "cubin")), help="what to give")
    commands["compile"].add_argument("-o", "--output", type=Path, help="without --emit: by its ending, .cu or .ptx")
    commands["bench"].add_argument("--top", type=_count, default=1, help="how many hints to time (default: 1)")
    for name in ("compile", "bench"):
        commands[name].add_argument("--hint", type=Path, help="a JSON file with a hint, or a list whose first is taken")
    _add_tuning(commands["tune"], commands["calibrate"], commands["serve"])
    commands["schema"].add_argument("name", nargs="?", default="hint", **_choice("schema", SCHEMAS))

    arguments = [re.sub(r"^--[\w-]+", lambda flag: flag[0].lower().replace("_", "-"), word) for word in argv]
    if arguments and not arguments[0].startswith("-"):
        if arguments[0].lower() not in _COMMANDS:
            parser.error(str(_unknown("command", arguments[0], _COMMANDS)))
        arguments[0] = arguments[0].lower()
    options, strangers = parser.parse_known_args(arguments)
    command = commands[options.command]
    if strangers:
        flag = strangers[0].partition("=")[0]
        owners = [f"carver {name}" for name, other in commands.items() if flag in _flags(other)]
        remedy = f" {flag} is for {' and '.join(owners)}." if owners else _nearest(flag, _flags(command))
        command.error(f"unrecognized arguments: {' '.join(strangers)}.{remedy}")
    if options.command not in ("schema", "calibrate", "serve"):
        _check(command, options)
    return options


def _flags(command: argparse.ArgumentParser) -> list[str]:
    return [flag for action in command._actions for flag in action.option_strings]


def _add_problem(command: argparse.ArgumentParser, *, planning: bool, many: bool) -> None:
    group = command.add_argument_group("the problem, C[m, n] = A[m, k] @ B[n, k].T")
    several = "; several, as in 1,16,128, give a plan" * many
    group.add_argument("--m", type=_tokens, nargs="+" if many else 1, help=f"tokens, or 'any' if symbolic{several}")
    group.add_argument("--n", type=_count)
    group.add_argument("--k", type=_count)
    group.add_argument("--a", help="the type of A, or a format such as fp8_block, mxfp8 or nvfp4 (default: float16)")
    group.add_argument("--b", help="the same for B, or codes: int4, uint4b8, gptq, awq, nf4, mxfp4, ... (default: A's)")
    group.add_argument("--group", type=_group, help="codes along k that share a scale, or -1 for all (default: 128)")
    group.add_argument("--no-repack", action="store_true", help="read codes as they lie, as the dlight rule does")
    group.add_argument("--tf32", action="store_true", help="allow float32 to be cut to 10 bits of mantissa")
    group.add_argument("--target", default="auto", help="a product, an architecture, a .toml file or 'auto' (default)")
    command.set_defaults(batch=1, experts=0, compiler=None, model=None, shapes=None, tp=None, expert_parallel=False)
    if planning:
        group.add_argument("--batch", type=_count, default=1, help="matmuls of this shape in one launch")
        group.add_argument("--experts", type=_count, default=0, help="matrices of B among which the m rows are shared")
        compilers = _choice("compiler", COMPILERS)
        command.add_argument("--for", dest="compiler", **compilers, help="rank for this compiler, and not for carver's")


def _add_many(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("many matmuls, in the place of --n and --k")
    source = group.add_mutually_exclusive_group()
    tokens = ",".join(map(str, MODEL_TOKENS))
    source.add_argument("--model", type=Path, help=f"a Hugging Face config.json or its folder (default --m: {tokens})")
    source.add_argument("--shapes", type=Path, help="a CSV or JSON file with m, n and k, and optionally a, b and group")
    group.add_argument("--tp", type=_count, help="GPUs that share each layer of the model (default: 1)")
    group.add_argument("--expert-parallel", action="store_true", help="give each of those GPUs whole experts")


def _add_tuning(
    tune: argparse.ArgumentParser, calibrate: argparse.ArgumentParser, serve: argparse.ArgumentParser
) -> None:
    tune.add_argument("--top", type=_count, default=TOP, help=f"how many hints to try (default: {TOP})")
    for each in (tune, calibrate):
        each.add_argument("--timeout", type=_count, default=TIMEOUT, help=f"seconds of a hang (default: {TIMEOUT})")
    calibrate.add_argument("-o", "--output", type=Path, help="a new .toml file; the text is printed either way")
    tune.add_argument("--dry-run", action="store_true", help="check in the emulator; time and store nothing")
    tune.add_argument("--json", action="store_true", help="print the hints that won, as a JSON list")
    for command in (tune, serve):
        command.add_argument("--tracker", metavar="HOST:PORT", required=command is serve, help="TVM's RPC tracker")
        command.add_argument("--key", required=command is serve, help="the tracker's name for servers of one kind")
    serve.add_argument("--host", default="127.0.0.1", help="where to listen: whoever reaches it can run any code here")
    serve.add_argument("--port", type=_count, default=9090, help="the first port to try (default: 9090)")


def _check(command: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    options.m = list(dict.fromkeys(count for counts in options.m or () for count in counts))
    if len(options.m) > (most := MOST_TOKEN_COUNTS if options.command == "hints" else 1):
        command.error(f"--m takes at most {most} here, got {len(options.m)} counts")
    if empty := [name for name in "ab" if getattr(options, name) == ""]:
        command.error(f"--{empty[0]} is empty; name a type, or leave the option out")
    if not options.model and (options.tp or options.expert_parallel):
        command.error("--tp and --expert-parallel need --model")
    if options.model or options.shapes:
        if options.n or options.k or (options.model and (options.batch > 1 or options.experts)):
            command.error("the file gives the shapes, so leave out --n and --k, and with a model --batch and --experts")
        if options.model and options.group and not options.b:
            command.error("with --model, --group needs --b: the config has its own group")
    elif missing := [f"--{name}" for name in "mnk" if not getattr(options, name)]:
        other = ", or else --model or --shapes" * (options.command == "hints" and "--n" in missing)
        command.error(f"the following arguments are required: {', '.join(missing)}{other}")


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or not 1 <= int(text) <= _LARGEST_EXTENT:
        raise argparse.ArgumentTypeError(f"expected an integer from 1 to {_LARGEST_EXTENT}, got {text!r}")
    return int(text)


def _group(text: str) -> int:
    return -1 if text.lower() in ("-1", "channel") else _count(text)


def _tokens(text: str) -> list[int | None]:
    if re.search(r",0\d\d\b", text):
        raise argparse.ArgumentTypeError(f"a comma parts two counts, so write {text} with none if it is one")
    return [None if word.lower() == "any" else _count(word) for word in re.findall(r"[^,\s]+", text) or [text]]


def _choice(kind: str, names: Collection[str]) -> dict[str, Any]:
    def choice(text: str) -> str:
        try:
            return _one_of(kind, text, names)
        except InvalidArgument as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return {"type": choice, "metavar": f"{{{','.join(names)}}}"}
