"""What to try after a run, from how its curve went."""

from metaopt.outer_train.history import Evaluation, Gain
from metaopt.outer_train.problem import Problem

_WEAK_SIGNAL = 0.3
_FEW_STEPS = 30


def advise(problem: Problem, outcome: str, points: list[Evaluation], test_gain: Gain | None) -> str:
    recipe, last = problem.recipe, points[-1]
    longer = f"continue with --outer-steps {2 * last.step}"
    slower = f"--outer-rate {recipe.outer_rate / 3:.2g}"
    best = max(points, key=lambda point: point.gain.mean)
    halfway = [point.gain for point in points if point.step <= last.step / 2]
    if any(task.trained is None for task in last.tasks.values()):
        advice = f"its episodes diverge, so try {slower} and --sigma {recipe.sigma / 3:.2g}."
    elif outcome == "better" and test_gain and test_gain.mean <= 0:
        advice = (
            "do not trust these weights. The test rows show no gain, so theta may have overfitted "
            "the validation rows. Use more of those, or more tasks."
        )
    elif outcome == "better" and (not halfway or best.gain.mean > max(g.high for g in halfway)):
        advice = f"the gain is still rising, so {longer}."
    elif outcome == "better":
        advice = "the gain has levelled off. Compare with tuned baselines in `metaopt benchmark`."
    elif outcome == "worse":
        advice = f"try {slower}, or --pairs {4 * recipe.pairs}."
    elif last.step < _FEW_STEPS:
        advice = f"the run was short, so {longer}."
    elif last.signal_to_noise is not None and last.signal_to_noise < _WEAK_SIGNAL:
        advice = f"the meta-gradient is mostly noise. {against_noise(problem)}"
    else:
        advice = f"{longer}, or try --outer-rate {3 * recipe.outer_rate:.2g}."
    if outcome != "better" and not recipe.auto_defaults:
        advice += " With auto_defaults = true, the recipe's unset keys are chosen to suit."
    if recipe.split == "train" and all("valid" in family.splits for family in problem.families):
        advice += " This says nothing of the validation data: for that, use --split valid."
    return advice


def against_noise(problem: Problem) -> str:
    recipe = problem.recipe
    return (
        f"Try --pairs {4 * recipe.pairs}, or --sigma {3 * recipe.sigma:.2g}, unless theta is "
        "already as good as these tasks can tell."
    )
