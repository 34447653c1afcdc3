"""The command line."""

import argparse
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from flashnorm.verify import flags
from flashnorm.verify.checking import check
from flashnorm.verify.checks import ALL_CHECKS
from flashnorm.verify.comparing import compare
from flashnorm.verify.info import info
from flashnorm.verify.runner import verify

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text}")
    return path


def _verify(only: list[str] | None, timeout: float, verbose: bool, report: Path | None) -> int:
    if not 0 < timeout < float("inf"):
        raise ValueError(f"--timeout must be a positive number of seconds, got {timeout}")
    return verify(only, timeout, verbose, report)


def _check(**given: Any) -> int:
    print(report := flags.run_with_flags(check, given))
    return int(not report)


def _compare(json: Path | None = None, plot: Path | None = None, **given: Any) -> int:
    if plot is not None and (plot.suffix not in _PLOT_FORMATS or importlib.util.find_spec("matplotlib") is None):
        raise ValueError(f"--plot needs matplotlib, and a file that ends in one of {', '.join(_PLOT_FORMATS)}")
    print(report := flags.run_with_flags(compare, given))
    if json is not None:
        report.write_json(json)
    if plot is not None:
        report.plot(plot)
    return int(not report)


def _info() -> int:
    print(info())
    return 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m flashnorm")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, purpose: str, **options: Any) -> argparse.ArgumentParser:
        found = commands.add_parser(run.__name__.lstrip("_"), help=purpose, description=purpose, **options)
        found.set_defaults(run=run, fail=found.error)
        return found

    only_given = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    flags.add_flags(command(_check, "check a call's output and gradients against fp64", **only_given))
    comparing = command(_compare, "compare a call with flash-attn, cuDNN or cuBLAS", **only_given)
    comparing.add_argument("--json", type=_writable, metavar="FILE", help="write the figures")
    comparing.add_argument("--plot", type=_writable, metavar="FILE", help="draw the times")
    flags.add_flags(comparing)
    command(_info, "print the versions, the GPU and its routes")
    verifying = command(_verify, "check every kernel on this GPU; on Blackwell, switch on those that win")
    verifying.add_argument("--only", action="append", choices=ALL_CHECKS, help="run this check alone; may be repeated")
    verifying.add_argument("--timeout", type=float, default=300, help="seconds for each check, compiling included")
    verifying.add_argument("--verbose", action="store_true", help="print every error figure")
    verifying.add_argument("--report", type=_writable, metavar="FILE", help="write all that it found, as JSON")
    given = vars(parser.parse_args(arguments))
    run, fail = given.pop("run"), given.pop("fail")
    try:
        return int(run(**given))
    except (ValueError, torch.OutOfMemoryError) as error:
        return int(fail(str(error)))


if __name__ == "__main__":
    raise SystemExit(main())
