"""Train the sweep points that losses.json lacks, and print every outcome as a Markdown table.

    python -m benchmarks.sweeps

It requires the `zoo` extra and Debian's python3-doc package. After changing a model, delete its
entries from benchmarks/sweeps/losses.json.
"""

from benchmarks.harness import create_parser, print_header, print_row
from benchmarks.sweeps import SWEEP_POINTS
from benchmarks.sweeps.outcomes import compute_outcome


def main() -> None:
    create_parser(__doc__).parse_args()
    print_header("sweep", "setting", "held-out loss", "progress", "outcome")
    for point in SWEEP_POINTS:
        outcome = compute_outcome(point)
        loss, progress = f"{outcome.loss:.3f}", f"{outcome.progress:.2f}"
        print_row(point.sweep, point.setting, loss, progress, outcome.label)


if __name__ == "__main__":
    main()
