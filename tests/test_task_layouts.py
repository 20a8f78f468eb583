"""The heads that the built-in tasks declare are the layers in which their models end."""

import jax
import pytest
from jax.extend import core
from test_real_tasks import OTHER_RUNGS, installed

from metaopt import layout
from metaopt.layout import paths
from metaopt.tasks.real.catalog import TASKS
from metaopt.tasks.sampled.catalog import EVERY_KIND

KEY = jax.random.key(0)
CONSTANT, DATA = (set(), None), (set(), set())
# Forces are derivatives of the energy, so that model is also run backwards.
LEFT_OUT = {*OTHER_RUNGS, "silicon_schnet"}


def follow(jaxpr, inputs):
    """Marks a value with the matrices that it is made of, or those that its data last met."""
    marks = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(values):
        return [CONSTANT if isinstance(v, core.Literal) else marks.get(v, CONSTANT) for v in values]

    for equation in jaxpr.eqns:
        given = read(equation.invars)
        if equation.primitive.name in ("jit", "scan", "custom_jvp_call"):
            results = follow(next(core.jaxprs_in_params(equation.params)), given)
        else:
            matrices = set().union(*(own for own, _ in given))
            met = [last for _, last in given if last is not None]
            result = (set(), matrices or set().union(*met)) if met else (matrices, None)
            results = [result] * len(equation.outvars)
        marks.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name in TASKS if name not in LEFT_OUT and not name.endswith("lora")]
    + [name for name, family in EVERY_KIND.items() if family.layout],
)
def test_the_heads_are_the_last_layers(name):
    task = installed(name).representative()
    params, state = jax.eval_shape(task.init, KEY)
    batch = jax.eval_shape(task.batch, task.data, KEY)
    jaxpr = jax.make_jaxpr(lambda *given: task.loss(*given)[0])(params, state, batch, KEY).jaxpr
    shapes = paths.shapes(params)
    weights = [({path}, None) if len(shape) > 1 else CONSTANT for path, shape in shapes.items()]
    ((_, last),) = follow(jaxpr, weights + [DATA] * (len(jaxpr.invars) - len(weights)))
    roles = {view.path: view.role for view in layout.read(task.layout, params)}
    tables = {path for path, role in roles.items() if role == "embedding"}
    assert last and {path for path, role in roles.items() if role == "head"} == last - tables
