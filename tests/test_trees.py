import jax
import jax.numpy as jnp

from metaopt._util import trees


def test_packing_keeps_every_bit():
    tree = {
        "weights": [jnp.arange(6.0).reshape(2, 3), jnp.float32(jnp.nan), jnp.zeros((0, 4))],
        "half": jnp.full(3, 0.1, jnp.bfloat16),
        "count": jnp.int32(2**30 + 1),
        "flag": jnp.array([True, False]),
        "keys": jax.random.split(jax.random.key(7), 2),
    }
    packed = trees.pack(tree)
    sizes = {"float32": 7, "bfloat16": 3, "int32": 1, "bool": 2, "uint32": 4}
    assert {name: vector.size for name, vector in packed.items()} == sizes
    unpacked = trees.unpack(packed, tree)
    assert jax.tree.map(jax.typeof, unpacked) == jax.tree.map(jax.typeof, tree)
    assert trees.digest(trees.unwrap_keys(unpacked)) == trees.digest(trees.unwrap_keys(tree))
