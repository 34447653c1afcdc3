"""The command line."""

import argparse

from flashnorm.verify.checks import ALL_CHECKS
from flashnorm.verify.runner import verify


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m flashnorm")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "verify", help="check every kernel, forward and backward, on this GPU; on Blackwell, switch on those that win"
    )
    command.add_argument("--only", action="append", choices=ALL_CHECKS, help="run this check alone; may be repeated")
    command.add_argument("--timeout", type=float, default=300, help="seconds for each check, compiling included")
    command.add_argument("--verbose", action="store_true", help="print every error figure")
    arguments = parser.parse_args()
    if not 0 < arguments.timeout < float("inf"):
        command.error(f"--timeout must be a positive number of seconds, got {arguments.timeout}")
    return verify(arguments.only, arguments.timeout, arguments.verbose)


if __name__ == "__main__":
    raise SystemExit(main())
