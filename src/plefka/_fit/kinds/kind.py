"""The interface through which `fit` handles binary, categorical, ordinal and kinetic data."""

from typing import Any, NamedTuple, Protocol

from ..._support.checks import as_mask
from ..._support.options import in_command, option
from ..data.inputs import Inputs
from ..data.rows import Fold
from ..methods.estimate import Estimate, FitOptions, Method


class Candidate(NamedTuple):
    """A method that `auto` tries, and the option that it tunes for that method, if any.

    For `l2`, `values` is the first penalty to try, multiplied by the number of rows. For
    `pseudocount`, it lists the values to try in decreasing order.
    """

    method: str
    option: str = "pseudocount"
    values: Any = ()


class Degeneracies(NamedTuple):
    """The columns and pairs of columns whose maximum-likelihood parameters are infinite.

    Attributes:
        constant: The indices of the constant columns.
        unseen: The pairs in which a joint state never occurs, apart from the duplicates. Each pair
            is a row of two indices.
        duplicates: The pairs in which one column determines the other.
        few_rows: Whether there are so few rows that the other columns predict each column exactly.
    """

    constant: Any
    unseen: Any
    duplicates: Any = ()
    few_rows: bool = False


class Kind(Protocol):
    """The parts of a fit that depend on the kind of data.

    Each kind also has a subclass of `Rows`, and a table of its methods in `METHODS`.

    Attributes:
        name: The name of the kind in messages.
        model: The class of the model, which is built from couplings, fields and an offset.
        units: A format string that describes the shape of the fields in messages.
        parameters: The words for what the number of rows is compared with, in the warning about too
            few rows.
        small_coupling: If no fitted coupling is larger than this, the data is not searched for
            degeneracies.
        auto: The name of the method that chooses among the other methods.
        independent: The name of the method that fits no couplings.
        never_together: The words that describe the two values of an `unseen` pair in messages.
        is_directed: Whether each pair has a separate coupling in each direction.
    """

    name: str
    model: Any
    units: str
    parameters: str
    small_coupling: float
    auto: str = "auto"
    independent: str = "independent"
    never_together: str = "are never seen together"
    is_directed: bool = False

    @property
    def if_too_large(self) -> str:
        """The remedy for a fit that needs too much memory."""
        return "Fit fewer columns."

    @property
    def auto_option(self) -> str:
        """The option that selects the method `auto` for this kind of data, for a message."""
        if in_command() and self.is_directed:
            return f"{option('kinetic', True)} {option('method', 'auto')}"
        return option("method", self.auto)

    def coupling_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the couplings, given the `shape` of the fields."""
        return 2 * shape

    def build(self, data: Any, couplings: Any, fields: Any, offset: Any) -> Any:
        """Return the model with these parameters."""
        return self.model.of_arrays(couplings, fields, offset)

    def as_mask(self, mask: Any, n: int) -> Any:
        """Check the user's mask, and return the allowed couplings."""
        return as_mask(mask, n)

    def parts(self, model: Any) -> tuple[Any, Any]:
        """Return the couplings and the fields of a model."""
        return model.couplings, model.fields

    def estimate(
        self, method: Method, data: Any, options: FitOptions, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        """Run a method under `jit`. Return its estimate, with no NaN fields, and its validity."""

    def measure(self, rows: Any) -> str:
        """Return the name of the quantity that `score` computes."""

    def score(self, model: Any, fold: Fold, *, pseudo: bool = False) -> float:
        """Return the mean score of the held-out rows. `pseudo` forces the log-pseudolikelihood."""

    def steepest(self, rows: Any) -> Any:
        """Return, for each pair, the smallest L1 penalty that keeps it out of an empty network."""
        raise ValueError(f"A {self.name} fit takes no {option('l1')}. Use {option('l2')}.")

    def most_likely(self, rows: Any) -> str | None:
        """Return the name of the maximum-likelihood method, or None if only regression exists."""
        return None

    def candidates(self, rows: Any, given: dict[str, Any]) -> list[Candidate]:
        """Return the methods that `auto` compares. Exactly one of them tunes `l2`.

        A tie goes to the earlier candidate.
        """

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        """Find the degeneracies of concrete data, among the pairs that `mask` allows."""

    def why_singular(self, inputs: Inputs) -> str:
        """Return why concrete data gave no finite model, as a clause, followed by the remedy."""

    def has_maximum(self, inputs: Inputs, options: FitOptions) -> Any:
        """Return false if there are duplicate columns or too few rows. This can be traced."""
        return True
