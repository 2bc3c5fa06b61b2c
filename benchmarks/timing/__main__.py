"""Time every public function and command on small and large inputs, and print Markdown tables.

    OMP_NUM_THREADS=1 python -m benchmarks.timing [SUITE ...] [--only TEXT]

The "gpu" suite requires a CUDA device, and runs only if it is named.
"""

import importlib

from benchmarks.harness import add_selection_argument, create_parser, print_header, print_row
from benchmarks.timing.case import COLUMNS, run_case

CPU_SUITES = ("theory", "simulation", "models", "commands", "outputs")


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "suites", (*CPU_SUITES, "gpu"), CPU_SUITES)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the cases whose name contains TEXT"
    )
    arguments = parser.parse_args()
    for suite in arguments.suites:
        print_header(suite, *COLUMNS)
        for case in importlib.import_module(f"benchmarks.timing.{suite}").list_cases():
            if arguments.only in case.name:
                print_row(case.name, *run_case(case))


if __name__ == "__main__":
    main()
