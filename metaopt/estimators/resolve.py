"""Turns a SPEC into the estimator that it names."""

import inspect
from typing import Any

from metaopt import estimators
from metaopt._config import specs, user_code


def estimator_of(source: str | estimators.Estimator, **defaults: Any) -> estimators.Estimator:
    """`defaults` fill the options that the estimator has and the SPEC does not set."""
    if isinstance(source, estimators.Estimator):
        return source
    spec = specs.parse(source)
    if is_users := specs.python_file(spec.target):
        factory = user_code.load_object(spec.target, "estimator")
    else:
        factory = type(estimators.get(spec.target))
    accepted = inspect.signature(factory).parameters if callable(factory) else ()
    options = {key: value for key, value in defaults.items() if key in accepted} | spec.options
    if is_users:
        return user_code.user_object(
            spec._replace(options=options), "estimator", (estimators.Estimator,)
        )
    return estimators.get(spec.target, **options)
