"""Type aliases for arrays."""

from typing import Any

from numpy.typing import NDArray

FloatArray = NDArray[Any]  # a NumPy array
Array = Any  # a NumPy, PyTorch or JAX array
