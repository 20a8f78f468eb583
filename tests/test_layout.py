"""What a layout reads in real models, and that the way a model is stored changes no step."""

import pickle

import equinox as eqx
import flax
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import assert_close, random_theta, random_tree
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from test_every_optimizer import build

from metaopt import Layout, MetaoptError, base, baselines, learned, pretrained
from metaopt._rules.facts import Facts
from metaopt._util import trees
from metaopt.layout import read

KEY = jax.random.key(0)
# The optimizers whose steps depend on what a tensor is, and not on how it is stored.
READ_THE_LAYOUT = ["muon", "soap", "shampoo", "adamw", "decay_weights"]
READ_THE_LAYOUT += ["normuon", "kl_shampoo", "splus"]
READ_THE_LAYOUT += ["pretrained@1", "pretrained@2", "mulo", "celo2"]


def reading(layout, params):
    return {view.path: f"{view.role} {view.axes}" for view in read(layout, params)}


def shaped(shapes):
    return {path: np.zeros(shape, "float32") for path, shape in shapes.items()}


def run(optimizer, params, grads, layout):
    """The parameters after all of the gradients, which are stacked on the first axis."""

    def step(state, grad):
        return optimizer.update(state, grad, loss=1.0, grad_fn=lambda _: grad), None

    def train(params, grads):
        return jax.lax.scan(step, optimizer.init(params, num_steps=20, layout=layout), grads)[0]

    return jax.device_get(jax.jit(train)(params, grads).params)


def test_haiku():
    def network(x):
        hk.Embed(11, 6)(jnp.zeros(2, int))
        hk.Conv1D(5, 3)(x[0])
        hk.Conv2DTranspose(5, 3, with_bias=False)(x)
        hk.BatchNorm(True, True, 0.9)(x, True)
        hk.layer_stack(3, name="stack")(lambda x: hk.Linear(6)(x))(x)

    params = jax.eval_shape(hk.transform_with_state(network).init, KEY, np.zeros((1, 8, 8, 6)))[0]
    assert reading(Layout(), params) == {
        "batch_norm/offset": "vector oooo",
        "batch_norm/scale": "vector oooo",
        "conv1_d/b": "vector o",
        "conv1_d/w": "convolution wio",
        "conv2_d_transpose/w": "convolution wwoi",
        "embed/embeddings": "embedding io",
        "stack/linear/b": "vector so",
        "stack/linear/w": "matrix sio",
    }


@pytest.mark.parametrize("has_bias", [True, False])
def test_flax_attention_apart_and_scanned(has_bias):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.MultiHeadAttention(2, use_bias=has_bias, name="attn")(nn.RMSNorm()(x)), None

    scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    for model, stack in (Block(), 1), (scanned(), 3):
        for view in read(None, jax.eval_shape(model.init, KEY, np.zeros((4, 8)), None)):
            expected = (8, 8) if view.path.endswith("kernel") else (8,)
            assert (view.stack, view.canonical_shape) == (stack, expected), view


def test_nnx():
    def model():
        up = nnx.vmap(lambda key: nnx.Linear(8, 16, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
        head = nnx.Linear(8, 11, use_bias=False, rngs=nnx.Rngs(0))
        return nnx.state(nnx.Dict(table=nnx.Embed(11, 8, rngs=nnx.Rngs(0)), up=up, head=head))

    assert reading(Layout(), jax.eval_shape(model)) == {
        "head/kernel": "head io",
        "table/embedding": "embedding io",
        "up/bias": "vector so",
        "up/kernel": "matrix sio",
    }


def test_equinox():
    def model():
        return {
            "a": eqx.nn.Conv2d(3, 3, 3, key=KEY),
            "b": eqx.nn.Conv1d(3, 4, 5, key=KEY),
            "c": eqx.filter_vmap(lambda k: eqx.nn.Linear(4, 4, key=k))(jax.random.split(KEY, 4)),
            "embed": eqx.nn.Embedding(11, 4, key=KEY),
        }

    params = jax.eval_shape(model)
    inferred = {
        "a/weight": "convolution oiww",
        "a/bias": "vector ooo",
        "b/weight": "convolution oiw",
        "b/bias": "vector oo",
        "c/weight": "matrix soi",
        "c/bias": "vector so",
        "embed/weight": "embedding io",
    }
    assert reading(Layout(), params) == reading(Layout(outputs_first=True), params) == inferred
    assert reading(None, params) == inferred


@pytest.mark.parametrize(
    "model",
    [
        {  # GPT-2
            "transformer.wte.weight": ((11, 8), "embedding io"),
            "transformer.h.0.attn.c_proj.weight": ((8, 8), "matrix io"),
            "transformer.h.0.mlp.c_fc.weight": ((8, 32), "matrix io"),
            "lm_head.weight": ((11, 8), "head oi"),
        },
        {  # the same names on torch.nn.Linear
            "transformer.h.0.attn.c_proj.weight": ((8, 8), "matrix oi"),
            "transformer.h.0.mlp.c_fc.weight": ((32, 8), "matrix oi"),
        },
        {  # T5
            "shared.weight": ((11, 8), "embedding io"),
            "encoder.block.0.layer.0.SelfAttention.q.weight": ((8, 8), "matrix oi"),
        },
        {  # ViT
            "vit.embeddings.cls_token": ((1, 1, 8), "vector ooo"),
            "vit.embeddings.position_embeddings": ((1, 197, 8), "embedding iio"),
            "vit.embeddings.patch_embeddings.projection.weight": (
                (8, 3, 16, 16),
                "convolution oiww",
            ),
            "classifier.weight": ((2, 8), "head oi"),
        },
    ],
)
def test_hugging_face(model):
    params = shaped({path: shape for path, (shape, _) in model.items()})
    assert reading(Layout(), params) == {path: expected for path, (_, expected) in model.items()}


def test_names_that_only_resemble_a_gain_or_a_head():
    expected = {
        "ada_ln/w": ((4, 6), "matrix io"),
        "ada_ln/b": ((6,), "vector o"),
        "gamma": ((4, 1, 1), "vector ooo"),
        "head_dim_proj": ((4, 2), "matrix io"),
        "multi_head_attention/w": ((4, 4), "matrix io"),
        "spectral_norm/w": ((4, 6), "matrix io"),
    }
    params = shaped({path: shape for path, (shape, _) in expected.items()})
    assert reading(None, params) == {path: read_as for path, (_, read_as) in expected.items()}


def test_the_rank_decides_what_no_name_tells():
    expected = {
        "a": ((4, 6), "matrix io"),
        "b": ((6, 4), "matrix io"),
        "row": ((1, 6), "matrix io"),
        "layers/conv/filter": ((3, 3, 4, 4), "convolution wwio"),
        "left": ((8, 2, 4), "matrix ioo"),
        "right": ((2, 4, 8), "matrix iio"),
        "tie": ((3, 2, 3), "matrix ioo"),
        "z": ((5, 6, 7), "matrix iio"),
    }
    params = shaped({path: shape for path, (shape, _) in expected.items()})
    assert reading(None, params) == {path: read_as for path, (_, read_as) in expected.items()}
    assert not any(view.recognised for view in read(None, params))


@pytest.mark.parametrize("root", ["", "params/", "~/"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("Dense_0", "head matrix matrix matrix"),
        ("Dense_0.kernel", "head matrix matrix matrix"),
        ("Dense_1", "matrix matrix head head"),
        ("*Dense_0", "head head matrix matrix"),
    ],
)
def test_a_head_at_the_top_does_not_name_its_namesakes_in_blocks(root, pattern, expected):
    layers = "Dense_0", "a/Dense_0", "a/Dense_1", "b/Dense_1"
    params = shaped({f"{root}{layer}/kernel": (4, 6) for layer in layers})
    assert [view.role for view in read(Layout(heads=pattern), params)] == expected.split()


def test_anything_can_be_declared():
    layout = Layout(
        outputs_first=True,
        stacked={"experts": 2, "net": 1},
        embeddings="table",
        heads=["last"],
        vectors=["mix"],
        axes={"up": "ioww", "net/o": "iio"},
    )
    shapes = {"net/experts": (2, 3, 4, 5), "net/o": (2, 3, 4, 5), "net/mix": (2, 3, 4)}
    params = random_tree(shapes | {"table": (7, 4), "last": (7, 4), "up": (2, 3, 4, 5)})
    views = read(layout, params)
    assert {view.path: (view.role, view.stack, view.canonical_shape) for view in views} == {
        "net/experts": ("matrix", 6, (5, 4)),
        "net/o": ("matrix", 2, (12, 5)),
        "net/mix": ("vector", 2, (12,)),
        "table": ("embedding", 1, (7, 4)),
        "last": ("head", 1, (4, 7)),
        "up": ("convolution", 1, (4, 5, 2, 3)),
    }
    assert_close(views[-1].to_canonical(params["up"])[0], params["up"].transpose(2, 3, 0, 1))
    for view in views:
        assert_close(view.from_matrices(view.to_matrices(params[view.path])), params[view.path])
    assert hash(layout) == hash(pickle.loads(pickle.dumps(layout)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stacked": ["block"]}, "'block' matches no parameter. Paths: b, w"),
        ({"heads": ["w", "head"]}, "'head' matches no"),
        ({"axes": {"w": "iio"}}, "matches no parameter with the axes 'iio'"),
        ({"axes": {"w": "ix"}}, "a letter for each axis"),
        ({"axes": ["w"]}, "axes must be a mapping"),
        ({"stacked": {"b": 2}}, "too few axes"),
        ({"embeddings": 3}, "must be a list of patterns"),
        ({"outputs_first": "yes"}, "true or false"),
    ],
)
def test_bad_layouts(options, message):
    with pytest.raises(MetaoptError, match=message):
        baselines.SGD().init(shaped({"w": (2, 3), "b": (3,)}), layout=Layout(**options))


def stored(model, stacked, outputs_first, heads):
    """A model of layers apart, inputs first and matrices of rank 2, stored in another way."""

    def store(name, x):
        if name == "conv":
            return x.transpose(3, 2, 0, 1) if outputs_first else x
        if x.ndim == 1 or name == "table":
            return x
        x = x.T if outputs_first else x
        if heads and name in ("query", "out"):
            is_last = (name == "query") != outputs_first
            return x.reshape(len(x), heads, -1) if is_last else x.reshape(heads, -1, len(x))
        return x

    model = jax.tree.map_with_path(lambda path, x: store(path[-1].key, x), model)
    blocks = jax.tree.map(lambda *x: jnp.stack(x), *model["attention"])
    return model | {"attention": blocks} if stacked else model


@pytest.mark.slow
@pytest.mark.parametrize("name", READ_THE_LAYOUT)
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@given(
    layers=st.integers(1, 3),
    heads=st.integers(2, 3),
    head_size=st.integers(2, 3),
    stacked=st.booleans(),
    outputs_first=st.booleans(),
    rank_3=st.booleans(),
)
@example(layers=2, heads=2, head_size=3, stacked=True, outputs_first=True, rank_3=True)
def test_the_way_a_model_is_stored_changes_no_step(
    name, layers, heads, head_size, stacked, outputs_first, rank_3
):
    if name == "decay_weights":
        optimizer = baselines.WeightDecay(baselines.SGD(0.01), 0.1)
    elif name in baselines.names():
        optimizer = baselines.get(name, learning_rate=0.01, weight_decay=1.0)
    elif name.startswith("pretrained"):
        optimizer = pretrained(weight_decay=1.0, version=int(name[-1]))
    else:
        options = (
            {"width_aware": True, "step_mult": 0.1} if name == "mulo" else {"weight_decay": 1.0}
        )
        architecture = learned.get(name.replace("mulo", "adafac_mlp"), **options)
        optimizer = architecture.opt_fn(random_theta(architecture))
    # Sides that differ by at most 1, or a covariance's null space would have an arbitrary basis.
    d = heads * head_size
    block = {"query": (d, d), "out": (d, d), "up": (d, d + 1), "g": (d,)}
    outer = {"table": (d + 1, d), "last": (d, d + 1), "conv": (heads, 1, head_size, d + 1)}

    def model(seed, steps=()):
        blocks = [random_tree(block, seed + 1 + layer, steps) for layer in range(layers)]
        return random_tree(outer, seed, steps) | {"attention": blocks}

    def store(model):
        return stored(model, stacked, outputs_first, heads if rank_3 else 0)

    def layout(outputs_first=False, stacked=False):
        return Layout(outputs_first, ["attention"] * stacked, ["table"], ["last"])

    params, grads = model(0), model(10, steps=(6,))
    expected = store(run(optimizer, params, grads, layout()))
    actual = run(optimizer, store(params), jax.vmap(store)(grads), layout(outputs_first, stacked))
    for path, start in trees.by_path(store(params)).items():
        ours, theirs = (trees.by_path(end)[path] - start for end in (actual, expected))
        assert abs(ours - theirs).max() < 2e-3 * abs(theirs).max(), path


DECAY_OPTIONS = {
    name: option
    for name in baselines.names()
    for option in ("weight_decay", "weight_decay_rate")
    if hasattr(build(name), option)
} | {"sgd": "decay_weights"}


@pytest.mark.slow
@pytest.mark.parametrize("name", DECAY_OPTIONS)
def test_weight_decay_spares_vectors_only_with_a_layout(name):
    shapes = {"w": (3, 3), "b": (3,), "scale": (2, 3)}
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(3,))
    if name == "prodigy":  # whose first steps are too short to see in weights of order 1
        params = jax.tree.map(lambda x: 1e-3 * x, params)

    def decayed(layout):
        def end(decay):
            options = {"learning_rate": 0.1, DECAY_OPTIONS[name]: decay}
            return run(baselines.get(name, **options), params, grads, layout)

        strong = 1e3 if name == "prodigy" else 0.5
        with_decay, without = end(strong), end(0.0)
        gaps = {key: abs(with_decay[key] - without[key]).max() for key in shapes}
        return {key for key, gap in gaps.items() if gap > 0.01 * gaps["w"]}

    assert decayed(Layout()) == {"w"}
    assert decayed(None) == ({"w"} if name == "muon" else set(shapes))


@pytest.mark.parametrize("name", ["muon", "soap", "shampoo"])
def test_embeddings_and_head_may_take_adam_at_a_rate_of_their_own(name):
    shapes = {"embed": (3, 3), "hidden": (3, 3), "lm_head": (3, 3)}
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(3,))
    optimizer = baselines.get(name, learning_rate=0.01, embedding_rate_factor=5.0, b2=0.99)
    adam = baselines.OptaxOptimizer(optax.adam(0.05, b2=0.99, nesterov=name == "muon"))
    expected = run(adam, params, grads, None)
    expected["hidden"] = run(baselines.get(name, learning_rate=0.01), params, grads, None)["hidden"]
    assert_close(run(optimizer, params, grads, None), expected, atol=1e-5)


class Stacks(base.Optimizer):
    """Steps by the number of members that it reads in each tensor."""

    def rule(self, num_steps):
        def steps(grads, params):
            counts = (view.stack for view in read(self.layout, grads))
            return jax.tree.map(lambda g: jnp.full_like(g, next(counts)), grads)

        return optax.stateless(steps)


def test_wrappers_pass_the_layout_inward_and_a_group_still_sees_its_neighbours():
    params = shaped({"w": (3, 4, 5), "b": (3, 5), "mine": (2, 4), "other": (4,)})
    inner = baselines.Groups(Stacks(), {"b": baselines.SGD(0.0), "other": Stacks()})
    options = {"decay_weights": 0.0, "clip_norm": 1, "accumulate": 1, "zero_nans": True, "ema": 0.5}
    optimizer = baselines.registry.wrap(baselines.Graft(inner, inner), options)
    grads = jax.tree.map(lambda x: x[None], params)
    moved = run(optimizer, params, grads, Layout(stacked=["mine"]))
    assert_close({k: x.mean() for k, x in moved.items()}, {"w": 3, "b": 0, "mine": 2, "other": 1})
    assert optimizer.layout is None


class OwnWrapper(base.Optimizer):
    def rule(self, num_steps):
        return Stacks().as_optax(num_steps)


def test_a_wrapper_that_knows_nothing_of_layouts_passes_them_on():
    optimizer = OwnWrapper()
    params, grads = shaped({"mine": (2, 4)}), shaped({"mine": (1, 2, 4)})
    assert run(optimizer, params, grads, Layout(stacked=["mine"]))["mine"].mean() == 2
    assert run(optimizer, params, grads, None)["mine"].mean() == 1


@pytest.mark.parametrize("layout", [None, Layout()])
def test_a_group_is_read_with_the_bias_that_went_to_another_group(layout):
    params = shaped({"w": (3, 4, 5), "b": (3, 5)})
    optimizer = baselines.Groups(OwnWrapper(), frozen="b")
    assert run(optimizer, params, jax.tree.map(lambda x: x[None], params), layout)["w"].mean() == 3


class Epochs(base.Optimizer):
    """Its state is the epochs that it was told."""

    def rule(self, num_steps):
        return optax.GradientTransformation(lambda _: self.facts.epochs, optax.identity().update)


def test_stated_facts_pass_through_any_wrapper_and_override_the_default():
    class Own(base.Optimizer):
        def rule(self, num_steps):
            return by_default.as_optax(num_steps)

    by_default = Epochs().with_defaults(facts=lambda num_steps: Facts(num_steps / 5))
    optimizer = baselines.ClipByValue(Own())
    assert optimizer.init(1.0, num_steps=10).rule_state == (2,)
    assert optimizer.init(1.0, num_steps=10, facts=Facts(7.0)).rule_state == (7,)


def test_a_default_layout_yields_only_to_a_given_one():
    params, grads = shaped({"mine": (2, 4)}), shaped({"mine": (1, 2, 4)})
    optimizer = baselines.ZeroNans(Stacks().with_defaults(Layout(stacked=["mine"])))
    assert run(optimizer, params, grads, None)["mine"].mean() == 2
    assert run(optimizer, params, grads, Layout())["mine"].mean() == 1


def test_a_group_may_name_only_hidden_parameters():
    params = {"hidden": optax.MaskedNode(), "w": 1.0}
    optimizer = baselines.Groups(baselines.SGD(0.5), {"hidden": 0.1}, frozen=["hid"])
    assert optimizer.update(optimizer.init(params), params).params["w"] == 0.5


def test_a_pattern_may_name_what_optax_gives_to_another_optimizer():
    muon = baselines.Muon(0.1).as_optax(layout=Layout(embeddings=["table"]))
    both = optax.partition({"muon": muon, "sgd": optax.sgd(1.0)}, {"w": "muon", "table": "sgd"})
    state = jax.eval_shape(both.init, shaped({"w": (2, 3), "table": (4, 2)}))
    assert [leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim == 2] == [(2, 3)]


@pytest.mark.parametrize("library", ["flax", "orbax", "pickle"])
def test_a_restored_state_knows_its_layout(library, tmp_path):
    optimizer, params = baselines.EMA(Stacks(), 0.5), {"mine": jnp.zeros((2, 4))}
    state = optimizer.init(params, layout=Layout(stacked=["mine"]))
    if library == "flax":
        state = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    elif library == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", state)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "state", state)
    else:
        state = pickle.loads(pickle.dumps(state))
    update = jax.jit(optimizer.update)
    assert optimizer.get_eval_params(update(state, params))["mine"].mean() == 1
    assert update(optimizer.init(params, layout=Layout()), params).params["mine"].mean() == 1
