"""The documented limits on a network's parameters, and validators that raise `InvalidNetwork`."""

from isometry.errors import InvalidNetwork
from isometry.validation import validate_integer, validate_real

MAX_DEPTH = 10**7
MAX_DEPTH_WITH_POSITIONS = 10_000  # the theory of positions visits every layer in turn
MAX_LAYER_COUNT = 4 * MAX_DEPTH  # including the layers without weights
MAX_NESTING = 16  # of `Residual` and `Repeat`
MAX_WIDTH = 10**9
MAX_SCALE = 1e12  # of sigma_w and similar factors. Its inverse is the minimum
MAX_VARIANCE = 1e300  # close to the largest float. Its inverse is the minimum
MAX_TOKENS = 2**20  # also the maximum length of a one-dimensional row of pixels
MAX_BATCH = 2**20
MAX_IMAGE_SIDE = 256
MAX_KERNEL_SIDE = 63
MIN_BATCH_NORM_VALUES = 6  # with fewer, 1 / (standard deviation) has an infinite fourth moment


def validate_scale(name: str, value: object, low: float = 1 / MAX_SCALE) -> float:
    """Return `value`, the parameter `name`, as a float in [`low`, MAX_SCALE]."""
    return validate_real(name, value, low, MAX_SCALE, InvalidNetwork)


def validate_variance(name: str, value: object) -> float:
    """Return `value`, the parameter `name`, as a float in [1 / MAX_VARIANCE, MAX_VARIANCE]."""
    return validate_real(name, value, 1 / MAX_VARIANCE, MAX_VARIANCE, InvalidNetwork)


def validate_flag(name: str, value: object) -> bool:
    """Return `value`, the parameter `name`, which must be a bool."""
    if not isinstance(value, bool):
        raise InvalidNetwork(f"{name} must be true or false, got {value!r}")
    return value


def validate_count(name: str, value: object, high: int = MAX_WIDTH) -> int:
    """Return `value`, the parameter `name`, as an int in [1, `high`]."""
    return validate_integer(name, value, 1, high, InvalidNetwork)


def validate_shape(name: str, value: object, high: int) -> tuple[int, ...]:
    """Return `value`, the parameter `name`, as a tuple of one or two ints in [1, `high`]."""
    sides = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(sides) not in (1, 2):
        raise InvalidNetwork(f"{name} must be one or two integers, got {value!r}")
    return tuple(validate_count(name, side, high) for side in sides)
