"""The singular values of a deep network's Jacobian: predicted, simulated, measured and set.

Names load when they are first used, so importing the package costs nothing.
"""

lazy from isometry import (
    errors as errors,
    jax as jax,
    laws as laws,
    plot as plot,
    studies as studies,
    torch as torch,
)
lazy from isometry.errors import (
    InvalidInput as InvalidInput,
    InvalidLaw as InvalidLaw,
    InvalidNetwork as InvalidNetwork,
    IsometryError as IsometryError,
    NoCriticalPoint as NoCriticalPoint,
    NotInitialised as NotInitialised,
    NotResolved as NotResolved,
    UnsupportedModel as UnsupportedModel,
)
lazy from isometry.free.operations import (
    free_power as free_power,
    free_product as free_product,
    free_sum as free_sum,
    free_sum_power as free_sum_power,
)
lazy from isometry.free.spikes import spike as spike
lazy from isometry.laws import Law as Law
lazy from isometry.network.activations import activation as activation
lazy from isometry.network.designs import cnn as cnn, mlp as mlp, transformer as transformer
lazy from isometry.network.layers import (
    Attention as Attention,
    BatchNorm as BatchNorm,
    Conv as Conv,
    Dense as Dense,
    Dropout as Dropout,
    Gated as Gated,
    LayerNorm as LayerNorm,
    Repeat as Repeat,
    Residual as Residual,
    RMSNorm as RMSNorm,
)
lazy from isometry.network.network import Network as Network
lazy from isometry.network.serialization import load as load, save as save
lazy from isometry.simulation.ensemble import simulate as simulate
lazy from isometry.simulation.matrices import (
    haar as haar,
    haar_rotate as haar_rotate,
    product_spectrum as product_spectrum,
)
lazy from isometry.spectrum.compare import compare as compare
lazy from isometry.spectrum.spectrum import Spectrum as Spectrum
lazy from isometry.studies.convergence import converge as converge
lazy from isometry.theory.attention_phases import attention_phases as attention_phases
lazy from isometry.theory.criticality import critical as critical
lazy from isometry.theory.fixed_points import fixed_points as fixed_points
lazy from isometry.theory.phase_diagram import phase_diagram as phase_diagram
lazy from isometry.theory.prediction import deep_limit as deep_limit, predict as predict
lazy from isometry.theory.propagation import propagate as propagate

__version__ = "0.2.0"
# A star import must not load a framework.
__all__ = [name for name in dir() if name[0] != "_" and name not in ("errors", "jax", "torch")]
