"""Where version 0.1.0 defined `benchmark.run`."""

from metaopt.benchmark.run import run as run
