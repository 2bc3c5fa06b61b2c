"""Benchmarks of speed, accuracy and training. Run them from the repository root:

    python -m benchmarks.NAME --help

docs/performance.md lists the commands, with their methods and results.
"""

import sys
from pathlib import Path

# The model zoo is shared with the tests, which import it as `support.zoo`.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
