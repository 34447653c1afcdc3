"""The command line."""

import argparse

from flashnorm.verify.runner import ALL_CHECKS, verify


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m flashnorm")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "verify", help="check every kernel, forward and backward, on this GPU"
    )
    command.add_argument("--only", action="append", choices=ALL_CHECKS, help="run this check alone; may be repeated")
    command.add_argument("--timeout", type=float, default=300, help="seconds for each check, compiling included")
    command.add_argument("--verbose", action="store_true", help="print every error figure")
    arguments = parser.parse_args()
    if not 0 < arguments.timeout < float("inf"):
        command.error(f"--timeout must be a positive number of seconds, got {arguments.timeout}")
    return verify(arguments.only or list(ALL_CHECKS), arguments.timeout, arguments.verbose)


if __name__ == "__main__":
    raise SystemExit(main())
