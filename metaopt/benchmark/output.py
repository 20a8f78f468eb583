"""Where version 0.1.0 defined `benchmark.report`."""

from metaopt.benchmark.report.export import report as report
