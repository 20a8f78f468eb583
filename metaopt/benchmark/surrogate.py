"""A Gaussian process over a few trials' scores, and the improvement that it expects elsewhere."""

import numpy as np

_NOISE = 0.01  # of the warped scores' variance
_ADDITIVE_SHARE = 0.7
_WIDEST_GAP = 8.0
_IGNORED = 1e6  # as a kernel's length


def expected_improvement(
    tried: np.ndarray, scores: np.ndarray, pending: np.ndarray, proposed: np.ndarray
) -> np.ndarray:
    """For each row of `proposed`. Scores are alike within a distance of about 1.

    A pending trial is believed to score as the model expects (Ginsbourger et al., 2010).
    """
    from scipy.stats import norm  # these are slow to import
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    # Most of a setting's effect is its own, so the model can add up gains that it saw apart.
    kernel = kernels.ConstantKernel() + (1 - _ADDITIVE_SHARE) * kernels.Matern(nu=2.5)
    for is_own in np.eye(tried.shape[1], dtype=bool):
        alone = kernels.Matern(np.where(is_own, 1.0, _IGNORED), nu=2.5)
        kernel += _ADDITIVE_SHARE / len(is_own) * alone
    # So few trials cannot fit the kernel's parameters too.
    model = GaussianProcessRegressor(kernel, alpha=_NOISE, optimizer=None)
    model.fit(tried, warped := _warped(scores))
    if len(pending):
        warped = np.append(warped, model.predict(pending))
        model.fit(np.concatenate([tried, pending]), warped)
    mean, deviation = model.predict(proposed, return_std=True)
    z = (warped.min() - mean) / deviation
    return deviation * (z * norm.cdf(z) + norm.pdf(z))


def _warped(scores: np.ndarray) -> np.ndarray:
    """The log of the gap to the best, so that runs which are far off or diverged drown nothing."""
    if not np.isfinite(scores).any():
        return np.zeros(len(scores))
    gaps = scores - scores.min()
    positive = gaps[np.isfinite(gaps) & (gaps > 0)]
    typical = np.median(positive) if len(positive) else 1.0
    warped = np.log1p(np.minimum(gaps / typical, _WIDEST_GAP))
    return (warped - warped.mean()) / (warped.std() or 1.0)
