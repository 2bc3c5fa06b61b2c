"""Experiments that test the theory against simulation."""

from isometry.studies.convergence import Convergence, converge
from isometry.studies.paper import CLAIMS, Claim

__all__ = ["CLAIMS", "Claim", "Convergence", "converge"]
