"""Specialises the shipped optimizer for each task, with the runs of Muon's full search.

    python scripts/compare_specialising.py runs/specialising wordnet_gpt speech_gru

It prints the test losses on the benchmark's fresh seeds, and what each search gained as it went.
The tasks must be in `real_valid@2`, whose stored cells of Muon it reuses.
"""

import sys
from pathlib import Path

import numpy as np

import metaopt
from metaopt.outer_train.history import FILE_NAME, History

STORED = Path(__file__).parent.parent / "baselines" / "real_valid_2"
RUNS = 22  # Muon has 16 trials, and runs its best three on two more seeds
SHOWN = 4, 8, 16


def compare(task: str, folder: Path) -> str:
    run = metaopt.train(tasks=task, method="search", outer_steps=RUNS, evaluate_seeds=2, out=folder)
    results = metaopt.benchmark.run(
        optimizers=[f"{run.out}:label=specialised"],
        references="muon",
        tasks=task,
        seeds=3,
        eval_batches=8,
        max_budget=2,
        reuse=[STORED],
        out=folder / "benchmark",
    )
    ours, muon = (results.cell(name, task).outcome for name in ("specialised", "muon"))
    assert ours and muon
    losses = (np.mean([curve[-1] for curve in one.curves["test/loss"]]) for one in (ours, muon))
    gains = [point.gain.mean for point in History.read(folder / FILE_NAME).evaluations]
    scores = np.log(np.array([trial.score for trial in muon.trials], float))
    by_runs = (
        " ".join(f"{np.nanmax(gained[:count]):.3f}" for count in SHOWN)
        for gained in (np.array(gains), scores[0] - scores)
    )
    speedup = results.standing("specialised").by_task[task]
    return " | ".join([task, *(f"{loss:.4g}" for loss in losses), str(speedup), *by_runs])


if __name__ == "__main__":
    metaopt.devices.configure()
    print(f"task | test loss | Muon's | speed-up | gain in log loss after {SHOWN} runs | Muon's")
    for name in sys.argv[2:]:
        print(compare(name, Path(sys.argv[1]) / name), flush=True)
