"""The exception classes of the package."""

from typing import Any


class IsometryError(Exception):
    """The base class of every exception that this package raises deliberately.

    Example:
        >>> issubclass(InvalidInput, IsometryError)
        True
    """


class InvalidInput(IsometryError, ValueError):
    """An argument for which the result is undefined, or that exceeds a documented limit.

    Example:
        >>> import isometry as iso
        >>> iso.haar(0)
        Traceback (most recent call last):
        isometry.errors.InvalidInput: rows must be at least 1, got 0
    """


class InvalidNetwork(InvalidInput):
    """A malformed network, layer or network file.

    Example:
        >>> import isometry as iso
        >>> iso.Dense(sigma_w=-1)
        Traceback (most recent call last):
        isometry.errors.InvalidNetwork: sigma_w must be positive, got -1
    """


class InvalidLaw(InvalidInput):
    """A probability law that is malformed, or that the requested operation does not accept.

    Example:
        >>> import isometry as iso
        >>> iso.laws.marchenko_pastur(-1)
        Traceback (most recent call last):
        isometry.errors.InvalidLaw: ratio must be positive, got -1
    """


class NoCriticalPoint(InvalidInput):
    """A request that no critical network, one whose mean of s^2 is 1, can satisfy.

    Example:
        >>> import isometry as iso
        >>> try:
        ...     iso.critical("relu", depth=4, spread=0.1)
        ... except iso.NoCriticalPoint:
        ...     print("a critical ReLU layer always adds 1 to the spread")
        a critical ReLU layer always adds 1 to the spread
    """


class UnsupportedModel(InvalidInput):
    """A model that the theory or the initializer does not support.

    Example:
        >>> issubclass(UnsupportedModel, ValueError)
        True
    """


class NotInitialised(UnsupportedModel):
    """A failure of `init_` that left the model unchanged.

    Either the new parameters failed its checks, or it would have overwritten trained weights. In
    the second case, `findings` is empty and `report` is None.

    Args:
        message: The error message.
        findings: The findings that blocked the initialization.
        report: The diagnostic report on the rejected parameters.

    Attributes:
        findings: The findings that blocked the initialization.
        report: The diagnostic report on the rejected parameters.

    Example:
        >>> NotInitialised("the gradient vanishes").findings
        ()
    """

    def __init__(self, message: str, findings: tuple[Any, ...] = (), report: Any = None) -> None:
        super().__init__(message)
        self.findings = findings
        self.report = report


class NotResolved(IsometryError, ArithmeticError):
    """A numerical failure: a value could not be computed to a guaranteed accuracy.

    Example:
        >>> import numpy as np
        >>> import isometry as iso
        >>> iso.activation(np.sign)
        Traceback (most recent call last):
        isometry.errors.NotResolved: sign() is discontinuous, or has an infinite derivative, at x=0
    """
