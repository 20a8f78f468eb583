"""Prints each estimator's bias, variance and cost on influence balancing, as a Markdown table."""

from metaopt import estimators

HORIZON, WINDOW = 100, 5
CASES = {
    "`nres`": estimators.get("nres", window=WINDOW),
    "`pes`": estimators.get("pes", window=WINDOW),
    "`full_es`": estimators.get("full_es"),
    "`truncated_es`": estimators.get("truncated_es", window=WINDOW),
    "`backprop`": estimators.get("backprop", window=WINDOW),
    "`backprop:whole=true`": estimators.get("backprop", window=HORIZON, whole=True),
}

print(
    "| Estimator | Mean / exact | Variance / exact² | Inner steps per update |\n|---|---|---|---|"
)
for label, estimator in CASES.items():
    result = estimators.check(estimator, max_steps=HORIZON, particles=16384)
    exact = float(result.exact[0])
    steps = estimator.runs_per_particle * (HORIZON if estimator.whole_episodes else WINDOW)
    mean = f"{result.mean[0] / exact:.3f} ± {result.standard_error[0] / exact:.3f}"
    print(f"| {label} | {mean} | {result.variance / exact**2:.2g} | {steps} |")
