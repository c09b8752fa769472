"""adabmDCA's Boltzmann learning, until its own chains reach the given Pearson coefficient."""

from adabmDCA.api.training import train_model


def boltzmann(path, pearson):
    def run():
        # It has a fifth of its default chains and five times its default rate, to be faster.
        settings = {"n_chains": 2000, "learning_rate": 0.05, "pseudocount": 0.001}
        found = train_model(path, alphabet="rna", target_pearson=pearson, device="cpu", **settings)
        assert found.converged
        parts = {name: x.numpy() for name, x in found.model.params.items()}
        return {"couplings": parts["coupling_matrix"], "fields": parts["bias"]}

    return run
