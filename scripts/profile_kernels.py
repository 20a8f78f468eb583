"""Shows where an outer step of PES spends a CPU's time. It needs Linux's `perf`.

    python scripts/profile_kernels.py adafac_mlp:hidden_size=4 fashion8_mlp32

It samples the running program. JAX's own tracer costs more than a small kernel does, so it would
overstate the cheapest ones.
"""

import os
import re
import subprocess
import sys
import tempfile

import time_metaopt

# A sample counts as the first kind that matches its library or its symbol.
KINDS = {
    "matrix products": r"ynn::dot_|gemm",
    "elementwise loops and sums": r"\[JIT\]|ynn::\w+_(avx|sse|neon)",
    "copies": r"memmove|memcpy|CopyThunk",
    "calling the kernels": "",
}
SECONDS = 3


def main(optimizer: str, task: str) -> None:
    advance, _ = time_metaopt.compiled_outer_step(
        optimizer=optimizer, tasks=task, pairs=16, window=50
    )
    with tempfile.TemporaryDirectory() as folder:
        record = f"perf record -q -o samples -e cpu-clock --pid {os.getpid()} sleep {SECONDS}"
        with subprocess.Popen(record.split(), cwd=folder) as sampler:
            while sampler.poll() is None:
                advance()
        report = "perf report -q -i samples --stdio --fields sample,dso,symbol"
        lines = subprocess.check_output(report.split(), cwd=folder, text=True).splitlines()
    samples = dict.fromkeys(KINDS, 0)
    for line in filter(None, lines):
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, line))
        samples[kind] += int(line.split()[0])
    for kind, count in samples.items():
        print(f"{count / sum(samples.values()):5.0%}  {kind}")


if __name__ == "__main__":
    main(*sys.argv[1:])
