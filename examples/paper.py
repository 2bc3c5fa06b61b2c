"""Run the experiments of docs/simulating.md, and save one figure for each.

Usage: python examples/paper.py OUTPUT_DIRECTORY [MAX_WIDTH]
"""

import sys
from pathlib import Path

from matplotlib import pyplot

import isometry as iso

output_directory = Path(sys.argv[1])
max_width = int(sys.argv[2]) if len(sys.argv) > 2 else 512
widths = [max_width // divisor for divisor in (32, 16, 8, 4, 2, 1)]
for name, run_experiment in iso.studies.CLAIMS.items():
    figure = iso.plot.claim(run_experiment(widths)).figure
    figure.savefig(output_directory / f"{name}.png", dpi=90)
    pyplot.close(figure)
