"""The words that messages and reports use for each fitting method."""

_TITLES = {
    "independent": "the independent model",
    "nmf": "naive mean field",
    "tap": "TAP",
    "weiss-lsq": "least-squares naive mean field",
    "tap-lsq": "least-squares TAP",
    "bethe": "the Bethe approximation",
    "sessak-monasson": "the Sessak-Monasson expansion",
    "pseudolikelihood": "pseudolikelihood",
    "elasso": "eLasso",
    "exact": "exact maximum likelihood",
    "monte-carlo": "Monte Carlo maximum likelihood",
    "k-pairwise": "K-pairwise maximum likelihood",
    "kinetic-independent": "the independent model",
    "kinetic-nmf": "kinetic naive mean field",
    "kinetic-tap": "kinetic TAP",
    "kinetic-gaussian": "kinetic Gaussian mean field",
    "kinetic-likelihood": "kinetic maximum likelihood",
}
# `plefka fit --hidden` sets `Fit.method` to the type of model and the training estimator, as in
# "rbm-tap".
_TRAINING_TITLES = {
    "weiss": "naive mean field",
    "tap": "TAP",
    "plefka-3": "the third-order Plefka expansion",
    "cd": "contrastive divergence",
    "pcd": "persistent contrastive divergence",
}


def method_title(method: str) -> str:
    """Return the plain-English name of a `Fit.method`, in a form that can follow "fitted by".

    Only proper names and acronyms have capitals. An unknown name is returned unchanged.
    """
    machine, _, estimator = method.partition("-")
    if machine in ("rbm", "dbm"):
        return _TRAINING_TITLES.get(estimator, method)
    return _TITLES.get(method, method)
