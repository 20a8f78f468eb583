"""The shipped optimizer, from the gradient to the step, in plain float64 NumPy.

It shares no code with metaopt. Every tensor is an (inputs, outputs) matrix, and a vector is one
row. Every gradient must be nonzero.
"""

from types import SimpleNamespace

import numpy as np
from numpy import exp, log, sqrt, tanh
from scipy.linalg import block_diag
from scipy.special import expit as sigmoid

UNITS = {
    "rate": 1, "gain": 1, "fall": 2, "decay": 1.5, "momentum": 1.5, "nesterov": 2, "averaging": 0.7,
    "lag": 2, "whitening": 2, "variance": 2, "damping": 2, "centering": 2, "post": 2, "ortho": 2,
}  # fmt: skip


def run(theta, weights, roles, gradients, num_steps, epochs, fine_tuning, step_size, weight_decay):
    """Yields the list of weights after each list of gradients."""
    tensors = [start(np.float64(w), role) for w, role in zip(weights, roles, strict=True)]
    shares = regimes(tensors, epochs, fine_tuning)
    readout = sum(share * theta[name]["w"] for name, share in shares.items())
    for t, grads in enumerate(gradients, 1):
        feedback = [observe(s, np.float64(g), t) for s, g in zip(tensors, grads, strict=True)]
        model = np.average(feedback, 0, [sqrt(s.w.size) for s in tensors])
        for s, own in zip(tensors, feedback, strict=True):
            x = np.concatenate([describe(s, t, num_steps, epochs), own, model])
            hidden = tanh(x @ theta["hidden"]["w"] + theta["hidden"]["b"])
            outputs = 0.5 * np.concatenate([x, hidden]) @ readout * list(UNITS.values())
            o = SimpleNamespace(**dict(zip(UNITS, outputs, strict=True)))
            update(s, o, t, num_steps, step_size, weight_decay, shares.get("tuned", 0))
        yield [s.w for s in tensors]


def start(w, role):
    s = SimpleNamespace(w=w, role=role, m=0 * w, lag=0 * w, v=0, slopes=np.zeros(4))
    s.power = s.mean_log_power = s.predicted = s.coherence = s.log_gain = 0
    s.floor = 0.09 if role == "vector" else 1 / max(w.shape)
    s.first_size = np.mean(w**2) + s.floor
    blocks = -(-len(w) // max(w.shape[1], 32))
    block = np.arange(len(w)) // -(-len(w) // blocks)
    s.blocks = [np.flatnonzero(block == index) for index in range(blocks)]
    s.p = [np.eye(len(s.blocks[0])) for _ in s.blocks]  # the last block may have unused rows
    return s


def regimes(tensors, epochs, fine_tuning):
    if fine_tuning:
        at_zero = [not s.w.any() for s in tensors if s.role != "vector"]
        return {"adapted" if np.mean(at_zero) > 0.4 else "tuned": 1}
    if epochs is None:
        return {"unknown": 1}
    scarcity = log(np.clip(epochs, 1, 4)) / log(4)
    return {"plentiful": 1 - scarcity, "scarce": scarcity}


def observe(s, grad, t):
    """Normalises the gradient, and returns the five signals that measure the run."""
    s.size = np.mean(s.w**2) + s.floor
    s.power += max(0.2, 1 / t) * (np.mean(grad**2) - s.power)
    s.g = grad / sqrt(s.power)
    s.mean_log_power += (log(s.power * s.size) - s.mean_log_power) / t
    s.fall = (s.mean_log_power - log(s.power * s.size)) / 2
    slopes = np.array([np.sum(s.g * s.w), np.sum(s.g * s.lag)])
    s.slopes += 0.1 * (np.concatenate([slopes, slopes**2]) - s.slopes)
    radial_slope, lag_slope = s.slopes[:2] / sqrt(s.slopes[2:] + 1e-18)
    descent = tanh(-4 * s.slopes[1] / (s.predicted + 1e-18))
    return 2 * tanh(s.fall / 2), 2 * radial_slope, 2 * lag_slope, 2 * descent, s.coherence / 2


def describe(s, t, num_steps, epochs):
    """Returns the thirteen signals of the tensor's role and size, the time and the epochs."""
    (inputs, outputs), progress = s.w.shape, (min(t, num_steps) - 1) / num_steps
    return [
        2,
        *(s.role == role for role in ("vector", "embedding", "head")),
        s.role == "head" and outputs < inputs,
        0 if s.role == "vector" else tanh(log(inputs / outputs) / 2),
        2 * progress - 1,
        2 * exp(-t / 10),
        2 * progress**8,
        log(min(num_steps, 10_000) / 250) / 2,
        log((1 + min(epochs or 3, 100)) / 4),
        tanh(log(s.size / s.first_size) / 2),
        2 * s.floor / s.first_size - 1,
    ]


def update(s, o, t, num_steps, step_size, weight_decay, is_tuned):
    remaining = 1 - (t - 1) / num_steps if t <= num_steps else min(1 / num_steps, 0.01)
    warm_up = 1 - exp(-t / (3 + num_steps / 100))
    log_rate = o.rate + s.log_gain - 2 * sigmoid(o.fall - 2) * max(s.fall, 0) - 3 * is_tuned
    rate = step_size * warm_up * remaining / sqrt(num_steps) * exp(min(log_rate, 3))
    decay = min(rate * min(3 * rate * exp(o.decay), 0.5), 0.5)
    extra_decay = 1 - exp(-2 * weight_decay * remaining / num_steps)
    if s.role == "vector":
        rate, decay, extra_decay = rate / 2, 0, 0
    length = rate * sqrt(s.w.size * s.size**0.8 * s.first_size**0.2)

    d = direction(s, o, t)
    d *= length / np.linalg.norm(d)
    lag_alpha = min(20 / num_steps * exp(o.lag), 0.5)
    step = d + decay * s.w + lag_alpha * np.clip(o.averaging, -0.5, 2) * s.lag
    s.w = s.w - step - extra_decay * s.w
    s.lag = (1 - lag_alpha) * (s.lag - step)
    s.predicted = (1 - lag_alpha) * (s.predicted + abs(np.sum(s.g * d)))
    s.log_gain += (2 * o.gain - s.log_gain) / (10 + num_steps / 10)


def direction(s, o, t):
    is_whitened, (inputs, outputs) = s.role in ("matrix", "head"), s.w.shape
    damping, alpha = 2 * sigmoid(o.damping - 2) + 0.002, sigmoid(o.momentum - 1)
    squares = np.mean(s.g**2, 1 if s.role == "embedding" else 0, keepdims=True)
    s.v = s.v + max(sigmoid(o.variance - 3), 1 / t) * (squares - s.v)
    a = s.g / sqrt(s.v + damping**2)
    if is_whitened:
        a = block_diag(*s.p)[:inputs, :inputs] @ a
        b = (a - sigmoid(o.centering + 2) * s.m) / sqrt(outputs)
        rate = max(0.5 * sigmoid(o.whitening - 2.7), 0.5 / t)
        s.p = [whiten(p, b[rows], rate, damping) for p, rows in zip(s.p, s.blocks, strict=True)]
    s.m = s.m + alpha * (a - s.m)
    s.coherence = log(np.sum(s.m**2) / np.sum(a**2) * (2 - alpha) / alpha + 0.1)
    d = s.m + 0.15 * (1 + o.nesterov) * a
    if is_whitened:
        d = orthogonalize(d, sigmoid(o.ortho + 1.5))
        d = d + 0.6 * exp(o.post) * block_diag(*s.p)[:inputs, :inputs] @ d
    return d


def whiten(p, b, rate, damping):
    b = np.pad(b, ((0, len(p) - len(b)), (0, 0)))
    covariance, one = b @ b.T + damping * p, np.eye(len(p))
    e = one + rate / (1 + rate * np.linalg.norm(covariance)) * (one - covariance)
    return e @ p @ e


def orthogonalize(matrix, scale):
    """Two Newton-Schulz steps are two odd polynomials of the singular values."""
    left, x, right = np.linalg.svd(matrix, full_matrices=False)
    x = scale * x / np.linalg.norm(x, 8)
    x = 6.9863 * x - 18.9663 * x**3 + 13.5171 * x**5
    x = 2.6924 * x - 1.9701 * x**3 + 0.4383 * x**5
    return left * x @ right
