"""What the one path of a fit asks of a kind of data."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from .estimate import Estimate, Method, Options
from .inputs import Inputs
from .rows import Fold


class Candidate(NamedTuple):
    """A method that `auto` tries, with ever weaker values of one option if it has any."""

    method: str
    option: str = "pseudocount"
    values: Sequence[float] = ()


class Degeneracies(NamedTuple):
    """Columns, and pairs as rows, whose maximum-likelihood parameters are infinite."""

    constant: Any
    unseen: Any  # pairs that never show one of their joint states, and are no duplicates
    duplicates: Any = ()
    few_rows: bool = False  # so few that the other columns predict each one without error


class Kind(Protocol):
    """A kind of data. It also has a subclass of `Rows`, and its methods in `METHODS`."""

    name: str
    model: Any  # the class, whose parts are couplings, fields and an offset
    units: str  # a format for the shape of the fields, in messages
    parameters: str  # what the rows must outnumber: the states past each column's first
    if_too_large: str  # the remedy
    gap_bias: str  # what missing cells do to a method that reads rows
    small_coupling: float  # a fit that stays within it is not searched for infinite couplings

    def estimate(
        self, method: Method, data: Any, options: Options, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        """Run a method, under a trace. Gives fields with no NaN, and whether they are valid."""

    def measure(self, rows: Any) -> str:
        """The name of what `score` computes."""

    def score(self, model: Any, fold: Fold) -> float:
        """The mean over the held-out rows."""

    def candidates(self, rows: Any, given: dict[str, Any]) -> list[Candidate]:
        """What `auto` compares, one of them along `l2`. The earlier one wins a tie."""

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        """Those of concrete data, among the pairs in `mask`."""

    def why_singular(self, inputs: Inputs) -> str:
        """Why concrete data gave no finite model, and the start of a sentence with the remedy."""

    def has_maximum(self, inputs: Inputs, options: Options) -> Any:
        """False, as a value that can be traced, where there are duplicates or too few rows."""
        return True
