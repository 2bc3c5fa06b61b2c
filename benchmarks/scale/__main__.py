"""Measure the library on language models from 1M to 500M parameters and up to 16,384 tokens.

    python -m benchmarks.scale usage [CASE ...] [--calls diagnose init_]
    python -m benchmarks.scale transfers llama-100M-4x512 --verbose

`usage` gives time and memory in training steps. `transfers` counts the bytes and the
synchronizations between the host and an emulated accelerator.
"""

from benchmarks.harness import add_selection_argument, create_parser
from benchmarks.scale.cases import CALL_FACTORIES, CASES
from benchmarks.scale.usage import report_usage
lazy from benchmarks.scale.transfers import report_transfers  # registers a device


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("report", choices=["usage", "transfers"])
    add_selection_argument(parser, "cases", CASES)
    parser.add_argument(
        "--calls", nargs="+", choices=list(CALL_FACTORIES), default=["diagnose", "monitor", "init_"]
    )
    parser.add_argument("--verbose", action="store_true", help="list the transfers' source lines")
    arguments = parser.parse_args()
    if arguments.report == "usage":
        report_usage(arguments.cases, arguments.calls)
    else:
        report_transfers(arguments.cases, arguments.calls, arguments.verbose)


if __name__ == "__main__":
    main()
