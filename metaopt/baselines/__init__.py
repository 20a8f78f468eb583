"""Hand-designed optimizers, their schedules and their wrappers."""

from metaopt.baselines import schedules
from metaopt.baselines.core import (
    SGD,
    SGDM,
    AdaBelief,
    AdaGrad,
    Adam,
    AdamW,
    Fromage,
    Lamb,
    Lars,
    PiecewiseLinearAdam,
    RAdam,
    RMSProp,
    Yogi,
)
from metaopt.baselines.factored import SM3, Adafactor
from metaopt.baselines.from_optax import OptaxOptimizer
from metaopt.baselines.groups import Groups
from metaopt.baselines.kronecker import SOAP, Shampoo
from metaopt.baselines.learnable import Learnable
from metaopt.baselines.modern import (
    SAM,
    AdEMAMix,
    HeavyBall,
    Lion,
    NAdamW,
    Nesterov,
    Prodigy,
    ScheduleFreeAdamW,
)
from metaopt.baselines.muon import Muon
from metaopt.baselines.norm_control import CautiousDecay, Hyperball
from metaopt.baselines.normuon import NorMuon
from metaopt.baselines.registry import get, names, search_space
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
