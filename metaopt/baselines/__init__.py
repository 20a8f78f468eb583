"""Hand-designed optimizers, their schedules and their wrappers."""

from metaopt.baselines import schedules
from metaopt.baselines.adagrad import AdaGrad, RMSProp
from metaopt.baselines.adam import (
    AdaBelief,
    Adam,
    AdamW,
    AdEMAMix,
    NAdamW,
    PiecewiseLinearAdam,
    RAdam,
    Yogi,
)
from metaopt.baselines.factored import SM3, Adafactor
from metaopt.baselines.from_optax import OptaxOptimizer
from metaopt.baselines.groups import Groups
from metaopt.baselines.kronecker import SOAP, Shampoo
from metaopt.baselines.layerwise import Fromage, Lamb, Lars
from metaopt.baselines.learnable import Learnable
from metaopt.baselines.lion import Lion
from metaopt.baselines.muon import Muon, NorMuon
from metaopt.baselines.norm_control import CautiousDecay, Hyperball
from metaopt.baselines.prodigy import Prodigy
from metaopt.baselines.registry import get, names, search_space
from metaopt.baselines.sam import SAM
from metaopt.baselines.scaled import ByRole
from metaopt.baselines.schedule_free import ScheduleFreeAdamW
from metaopt.baselines.sgd import SGD, SGDM, HeavyBall, Nesterov
from metaopt.baselines.whitening import KLShampoo, SPlus
from metaopt.baselines.wrappers import (
    EMA,
    Accumulate,
    ClipByGlobalNorm,
    ClipByValue,
    Graft,
    WeightDecay,
    ZeroNans,
)

__all__ = [
    "EMA",
    "SAM",
    "SGD",
    "SGDM",
    "SM3",
    "SOAP",
    "Accumulate",
    "AdEMAMix",
    "AdaBelief",
    "AdaGrad",
    "Adafactor",
    "Adam",
    "AdamW",
    "ByRole",
    "CautiousDecay",
    "ClipByGlobalNorm",
    "ClipByValue",
    "Fromage",
    "Graft",
    "Groups",
    "HeavyBall",
    "Hyperball",
    "KLShampoo",
    "Lamb",
    "Lars",
    "Learnable",
    "Lion",
    "Muon",
    "NAdamW",
    "Nesterov",
    "NorMuon",
    "OptaxOptimizer",
    "PiecewiseLinearAdam",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "SPlus",
    "ScheduleFreeAdamW",
    "Shampoo",
    "WeightDecay",
    "Yogi",
    "ZeroNans",
    "get",
    "names",
    "schedules",
    "search_space",
]
