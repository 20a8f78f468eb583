"""Shows where a mode of `time_metaopt.py` spends its kernels' time on a CPU.

    python scripts/profile_kernels.py update mlp 32
    python scripts/profile_kernels.py outer_step celo2 teacher_mlp

Tracing costs about a microsecond a kernel, so it overstates the smallest ones. The trace of a whole
training run does not fit in memory, so take `outer_step` in place of `pes` or `quick`.
"""

import collections
import re
import sys
import tempfile
from pathlib import Path

import jax
import time_metaopt

# The first that matches a kernel's name.
KINDS = {
    "control flow, counted in its kernels": r"^(while|call|cond)",
    "library products and sums": r"^(ynn|dot)",
    "decompositions": r"^(eigh|custom-call)",
    "copies and stacking": r"copy|concatenate|stack|gather|slice_fusion",
    "elementwise loops": "",
}


def main(mode: str, *arguments: str) -> None:
    if mode != "update":
        time_metaopt.devices.configure()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            time_metaopt.MODES[mode](*arguments)
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    by_name: dict[str, float] = collections.defaultdict(float)
    for plane in profile.planes:
        for event in (event for line in plane.lines for event in line.events):
            if event.name in by_name or "hlo_op" in dict(event.stats):
                by_name[event.name] += event.duration_ns
    by_kind = dict.fromkeys(KINDS, 0.0)
    for name, duration in by_name.items():
        by_kind[next(kind for kind, text in KINDS.items() if re.search(text, name))] += duration
    kernels = list(by_kind.items())[1:]
    for kind, duration in kernels:
        print(f"{duration / sum(total for _, total in kernels):5.0%}  {kind}")


if __name__ == "__main__":
    main(*sys.argv[1:])
