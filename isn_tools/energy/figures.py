"""Numbers that say where they came from."""

from dataclasses import dataclass
from enum import Enum

PHASES = ("preprocessing", "computing", "communicating")
PREPROCESSING, COMPUTING, COMMUNICATING = range(3)


class Basis(str, Enum):
    #: Timed by the recorder, or summed from the power log's samples.
    MEASURED = "measured"
    #: Watts from the options or the topology.
    STATED = "stated"
    #: Watts from the power log, by least squares.
    FITTED = "fitted"
    #: Measured seconds times stated or fitted watts.
    ESTIMATED = "estimated"
    #: Of a run that did not take place.
    PREDICTED = "predicted"


@dataclass(frozen=True)
class Figure:
    value: float
    basis: Basis
    #: Half of the 95% interval that the fit's scatter gives, if there was a fit.
    error: float | None = None
