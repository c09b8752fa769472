"""Mean-field inference and learning in Boltzmann machines."""

import importlib as _importlib

from . import io, operators, papers, units
from ._dca.contacts import contact_scores
from ._dca.mutations import mutation_energies
from ._fit.data.moments import Moments
from ._fit.data.reweighting import sequence_weights
from ._fit.diagnostics.assess import Report, assess
from ._fit.diagnostics.bootstrap import Intervals, bootstrap
from ._fit.diagnostics.correlations import Correlations
from ._fit.diagnostics.networks import Comparison, Strength, compare, node_strength
from ._fit.diagnostics.potts_report import PottsReport
from ._fit.fit import fit
from ._fit.reconstruct import reconstruct
from ._fit.result import Fit
from ._fixed_point.adjoints import Implicit, Unrolled
from ._fixed_point.anderson import Anderson
from ._fixed_point.annealed import Annealed
from ._fixed_point.automatic import Automatic
from ._fixed_point.damped import Damped
from ._fixed_point.driver import AbstractUpdateRule, History
from ._fixed_point.flow import Flow
from ._fixed_point.lagged import Lagged
from ._fixed_point.newton import Newton
from ._fixed_point.problem import Point
from ._fixed_point.sequential import Sequential
from ._free_energy.adaptive_tap.free_energy import AdaptiveTAP
from ._free_energy.base import AbstractFreeEnergy
from ._free_energy.bethe.free_energy import Bethe
from ._free_energy.bethe.tree_reweighted import TreeReweighted
from ._free_energy.conditioned import Conditioned
from ._free_energy.diagrams import Diagram
from ._free_energy.exact import Exact
from ._free_energy.kikuchi.free_energy import Kikuchi
from ._free_energy.plefka import TAP, Plefka, Weiss
from ._infer.ground_state import ground_state
from ._infer.infer import Answer, infer
from ._infer.minima import Minima, minima
from ._infer.mixture import Mixture, mixture
from ._infer.thermodynamics import Thermodynamics, thermodynamics
from ._kinetic.evolve import Evolution, evolve
from ._kinetic.simulate import simulate
from ._kinetic.stationary import Stationary, stationary
from ._landscape.continuation import Branch, continuation
from ._landscape.saddle import saddle
from ._landscape.transitions import Transition, coexistence, critical_point
from ._models.belief_network import BeliefNetwork
from ._models.ensembles import sherrington_kirkpatrick
from ._models.factor_graph import FactorGraph
from ._models.ising import Ising
from ._models.k_pairwise import KPairwise
from ._models.kinetic_ising import KineticIsing
from ._models.lattice import lattice
from ._models.model import AbstractModel, Model
from ._models.potts import Potts
from ._models.rbm import RBM
from ._models.regression import linear_regression
from ._models.sparse import SparseIsing
from ._models.triplets import TripletIsing
from ._sample.hopfield import hebb, recall
from ._sample.importance import SampledLogZ, annealed_importance_sampling
from ._sample.sample import sample
from ._sample.schedule import Schedule
from ._sample.tempering import Tempering, parallel_tempering
from ._solve.inclusion import inclusion_probabilities
from ._solve.response import covariance, pair_marginals, response
from ._solve.solution import Solution
from ._solve.solve import solve
from ._solve.stability import Stability, stability
from ._solve.status import InvalidInput, Status
from ._sweep.result import Sweep
from ._sweep.sweep import sweep
from ._train.annealed import HeatBath, PairEquations, ProductOfMeans
from ._train.contrastive_divergence import ContrastiveDivergence
from ._train.inference import log_likelihood, predict
from ._train.persistent_means import PersistentMeans
from ._train.solved import Enumeration, FreeEnergyGradient, LinearResponse
from ._train.train import train
from ._train.training import Training

__version__ = "0.3.0"

__all__ = [
    "RBM",
    "TAP",
    "AbstractFreeEnergy",
    "AbstractModel",
    "AbstractUpdateRule",
    "AdaptiveTAP",
    "Anderson",
    "Annealed",
    "Answer",
    "Automatic",
    "BeliefNetwork",
    "Bethe",
    "Branch",
    "Comparison",
    "Conditioned",
    "ContrastiveDivergence",
    "Correlations",
    "Damped",
    "Diagram",
    "Enumeration",
    "Evolution",
    "Exact",
    "FactorGraph",
    "Fit",
    "Flow",
    "FreeEnergyGradient",
    "HeatBath",
    "History",
    "Implicit",
    "Intervals",
    "InvalidInput",
    "Ising",
    "KPairwise",
    "Kikuchi",
    "KineticIsing",
    "Lagged",
    "LinearResponse",
    "Minima",
    "Mixture",
    "Model",
    "Moments",
    "Newton",
    "PairEquations",
    "PersistentMeans",
    "Plefka",
    "Point",
    "Potts",
    "PottsReport",
    "ProductOfMeans",
    "Report",
    "SampledLogZ",
    "Schedule",
    "Sequential",
    "Solution",
    "SparseIsing",
    "Stability",
    "Stationary",
    "Status",
    "Strength",
    "Sweep",
    "Tempering",
    "Thermodynamics",
    "Training",
    "Transition",
    "TreeReweighted",
    "TripletIsing",
    "Unrolled",
    "Weiss",
    "annealed_importance_sampling",
    "assess",
    "bootstrap",
    "coexistence",
    "compare",
    "contact_scores",
    "continuation",
    "covariance",
    "critical_point",
    "evolve",
    "fit",
    "ground_state",
    "hebb",
    "inclusion_probabilities",
    "infer",
    "io",
    "lattice",
    "linear_regression",
    "log_likelihood",
    "minima",
    "mixture",
    "mutation_energies",
    "node_strength",
    "operators",
    "pair_marginals",
    "papers",
    "parallel_tempering",
    "predict",
    "recall",
    "reconstruct",
    "response",
    "saddle",
    "sample",
    "sequence_weights",
    "sherrington_kirkpatrick",
    "simulate",
    "solve",
    "stability",
    "stationary",
    "sweep",
    "thermodynamics",
    "train",
    "units",
]


def __getattr__(name: str) -> object:
    """Import `plefka.plot` on first use, so that importing plefka does not load matplotlib."""
    if name != "plot":
        raise AttributeError(f"module 'plefka' has no attribute {name!r}")
    return _importlib.import_module("plefka.plot")
