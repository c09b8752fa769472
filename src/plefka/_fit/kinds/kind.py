"""What the one path of a fit asks of a kind of data."""

from typing import Any, NamedTuple, Protocol

from ..._support.checks import as_mask
from ..data.inputs import Inputs
from ..data.rows import Fold
from ..methods.estimate import Estimate, FitOptions, Method


class Candidate(NamedTuple):
    """A method that `auto` tries, and the option that it tunes, if any.

    For `l2` that has a first value, in units of one row; for a pseudocount, falling values.
    """

    method: str
    option: str = "pseudocount"
    values: Any = ()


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
    small_coupling: float  # a fit that stays within it is not searched for infinite couplings
    auto: str = "auto"  # the name of the method that chooses among the others
    independent: str = "independent"  # and of the one with no couplings
    never_together: str = "are never seen together"  # said of the values of an `unseen` pair
    is_directed: bool = False  # whether a pair has a coupling each way

    def coupling_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For rows of this `shape`."""
        return 2 * shape

    def build(self, data: Any, couplings: Any, fields: Any, offset: Any) -> Any:
        """The model of an estimate."""
        return self.model.of_arrays(couplings, fields, offset)

    def as_mask(self, mask: Any, n: int) -> Any:
        """Check the user's mask, and return the allowed couplings."""
        return as_mask(mask, n)

    def parts(self, model: Any) -> tuple[Any, Any]:
        """Its couplings and fields again."""
        return model.couplings, model.fields

    def estimate(
        self, method: Method, data: Any, options: FitOptions, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        """Run a method, under a trace. Gives fields with no NaN, and whether they are valid."""

    def measure(self, rows: Any) -> str:
        """The name of what `score` computes."""

    def score(self, model: Any, fold: Fold, *, pseudo: bool = False) -> float:
        """The mean over the held-out rows; with `pseudo`, that of the log-pseudolikelihood."""

    def steepest(self, rows: Any) -> Any:
        """For each pair, the L1 penalty that keeps it at zero in the empty network."""
        raise ValueError(f"A {self.name} fit takes no l1.")

    def most_likely(self, rows: Any) -> str | None:
        """Return the method of maximum likelihood, if the kind has one besides its regression."""
        return None

    def candidates(self, rows: Any, given: dict[str, Any]) -> list[Candidate]:
        """What `auto` compares, one of them along `l2`. The earlier one wins a tie."""

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        """Those of concrete data, among the pairs in `mask`."""

    def why_singular(self, inputs: Inputs) -> str:
        """Why concrete data gave no finite model, and the start of a sentence with the remedy."""

    def has_maximum(self, inputs: Inputs, options: FitOptions) -> Any:
        """False, as a value that can be traced, where there are duplicates or too few rows."""
        return True
