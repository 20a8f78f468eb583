"""Compares optimizers fairly: it tunes them, runs them, scores them and writes the report."""

from metaopt.benchmark.candidates import tunable
from metaopt.benchmark.report.export import report
from metaopt.benchmark.results import Results
from metaopt.benchmark.run import run
from metaopt.benchmark.settings import Settings

__all__ = ["Results", "Settings", "report", "run", "tunable"]
