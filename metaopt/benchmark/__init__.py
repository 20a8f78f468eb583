"""Fair comparison of optimizers: tuning, runs, scores and the report."""

from metaopt.benchmark.output import report
from metaopt.benchmark.results import Results
from metaopt.benchmark.settings import Settings
from metaopt.benchmark.suite import run

__all__ = ["Results", "Settings", "report", "run"]
