"""regard.jax on four CPU devices: the unsharded results, and no gather."""

import re
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_support import assert_alike, normal, qkv, saved_and_loaded, with_gradients
from score_functions import every_pattern

import regard.flax
from regard.jax import attention, dot_product_attention

TOKENS = P("data", None, "model")
dropping = partial(attention, causal=True, dropout_p=0.3, return_lse=True)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def axis_type(request):
    return request.param


def mesh_of(data, model, axis_type=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), (data, model)), ("data", "model"), (axis_type,) * 2)


def collectives(run, arrays, mesh, **specs):
    """Checks the sharded results against the unsharded ones, and names the communication that they took."""
    placed = {
        name: jax.device_put(x, NamedSharding(mesh, specs.get(name, P()))) for name, x in arrays.items()
    }
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(placed).compile()
    assert_alike(compiled(placed), jax.jit(run)(arrays))
    return set(re.findall(r"all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text()))


def test_batch_and_heads_need_no_communication(axis_type):
    arrays = qkv(batch=4) | {"bias": normal(4, 4, 19, 23), "alibi_slopes": normal(4) / 9}
    arrays |= {
        "segment_ids_q": np.ones((4, 19), int),
        "segment_ids_kv": np.arange(4 * 23).reshape(4, 23) // 60,
    }
    arrays |= {"seqlens_q": np.array([19, 3, 0, 7]), "rng_state": jax.random.key(0)}
    specs = dict.fromkeys("qkv", TOKENS) | {"bias": P("data", "model"), "segment_ids_kv": P("data")}
    assert collectives(with_gradients(dropping), arrays, mesh_of(2, 2, axis_type), **specs) == set()


def test_a_score_function_gets_the_whole_calls_batch_entry_and_head():
    tensors = every_pattern(4, 4, 19, 23)
    run = with_gradients(partial(attention, score_function=tensors.pop("score_function")))
    arrays = qkv(batch=4) | {name: tensor.numpy() for name, tensor in tensors.items()}
    assert "all-reduce" in collectives(run, arrays, mesh_of(2, 2), **dict.fromkeys("qkv", TOKENS))


def test_a_score_functions_operands_may_have_leading_zeros():
    run = with_gradients(partial(attention, score_function="score; head; to_real 01; multiply 0 002"))
    assert not collectives(run, qkv(), mesh_of(2, 2), **dict.fromkeys("qkv", TOKENS))


@pytest.mark.parametrize(
    ("shape", "spec"), [((19, 23), P()), ((1, 4, 19, 23), P(None, "model")), ((2, 1, 1, 23), P("data"))]
)
def test_gradients_of_shared_inputs_are_summed(axis_type, shape, spec):
    arrays = qkv() | {"bias": normal(*shape), "sinks": normal(4)}
    specs = dict.fromkeys("qkv", TOKENS) | {"bias": spec, "sinks": P("model")}
    assert collectives(with_gradients(attention), arrays, mesh_of(2, 2, axis_type), **specs) == {"all-reduce"}


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_more_shards_than_key_value_heads(axis_type, kv_heads):
    arrays = qkv(heads=8, kv_heads=kv_heads) | {"rng_state": jax.random.key(0)}
    assert collectives(with_gradients(dropping), arrays, mesh_of(1, 4, axis_type), q=TOKENS) == {"all-reduce"}


@pytest.mark.parametrize("shape", [(2, 2), (1, 4)], ids=["own heads", "picked heads"])
def test_descales_follow_their_batch_entries_and_heads(shape):
    arrays = qkv(heads=8, dtype=jax.numpy.float8_e4m3fn) | {
        "q_descale": np.float32([[0.5], [2]]),
        "k_descale": np.float32([[0.5, 2], [1, 4]]),
        "v_descale": np.float32([0.25, 2]),
    }

    def run(arrays):
        return attention(**arrays).astype(np.float32)

    assert collectives(run, arrays, mesh_of(*shape), q=TOKENS) == set()


def test_a_hessian_product_with_dropout_and_shared_inputs(axis_type):
    def product(arrays):
        def loss(learned):
            return jax.numpy.sin(attention(**arrays | learned, dropout_p=0.3)).sum()

        learned = {name: array for name, array in arrays.items() if name != "rng_state"}
        return jax.jvp(jax.grad(loss), (learned,), (learned,))

    arrays = qkv(queries=5, keys=6) | {
        "bias": normal(5, 6),
        "sinks": normal(4),
        "rng_state": jax.random.key(0),
    }
    specs = dict.fromkeys("qkv", TOKENS) | {"sinks": P("model")}
    assert collectives(product, arrays, mesh_of(2, 2, axis_type), **specs) == {"all-reduce"}


def test_two_mesh_axes_on_the_batch_in_another_layout():
    arrays = {name: x.swapaxes(0, 1) for name, x in qkv(batch=4).items()} | {"rng_state": jax.random.key(0)}
    specs = dict.fromkeys("qkv", P(None, ("model", "data")))
    assert (
        collectives(with_gradients(partial(dropping, layout="sbhd")), arrays, mesh_of(2, 2), **specs) == set()
    )


def test_packed_tokens_and_pages_split_by_head():
    arrays = {name: x[0] for name, x in qkv(keys=19).items()}
    arrays |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), np.array([0, 4, 19]))
    run = with_gradients(partial(attention, layout="thd"))
    assert collectives(run, arrays, mesh_of(2, 2), **dict.fromkeys("qkv", P(None, "model"))) == set()

    paged = qkv() | {"page_table": np.array([[1, 0], [0, 1]]), "seqlens_kv": np.array([30, 5])}
    specs = dict.fromkeys("kv", P(None, None, "model")) | {"q": TOKENS}
    assert collectives(lambda arrays: attention(**arrays), paged, mesh_of(2, 2), **specs) == set()


@pytest.mark.parametrize(
    ("sizes", "specs"),
    [
        ({"queries": 20, "keys": 24}, dict.fromkeys("qkv", P("data", "model"))),
        ({"heads": 6, "kv_heads": 3}, {"q": TOKENS}),
    ],
    ids=["sequence", "across groups"],
)
def test_other_splits_are_gathered(axis_type, sizes, specs):
    arrays = qkv(**sizes) | {"rng_state": jax.random.key(0)}
    assert "all-gather" in collectives(with_gradients(dropping), arrays, mesh_of(2, 2, axis_type), **specs)


def test_vmap_over_a_sharded_axis(axis_type):
    run = with_gradients(lambda q, k, v: jax.vmap(attention)(q, k, v))
    specs = dict.fromkeys("qkv", P("data", None, None, "model"))
    assert collectives(run, qkv(4, batch=3), mesh_of(2, 2, axis_type), **specs) == set()


def test_the_drop_in(axis_type):
    def call(q, k, v, lengths):
        return dot_product_attention(q, k, v, key_value_seq_lengths=lengths, is_causal=True)

    specs = dict.fromkeys("qkv", TOKENS) | {"lengths": P("data")}
    arrays = qkv() | {"lengths": np.array([0, 9])}
    assert collectives(with_gradients(call), arrays, mesh_of(2, 2, axis_type), **specs) == set()


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_function_for_flax(axis_type, rate):
    def call(q, k, v, mask, key):
        return regard.flax.dot_product_attention(q, k, v, mask=mask, dropout_rate=rate, dropout_rng=key)

    specs = dict.fromkeys("qkv", TOKENS) | {"mask": P("data")}
    arrays = qkv() | {"mask": normal(2, 1, 19, 23) > 1.5, "key": jax.random.key(0)}
    assert collectives(with_gradients(call), arrays, mesh_of(2, 2, axis_type), **specs) == set()


@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["all axes", "one axis"])
def test_inside_shard_map(manual):
    mesh, tokens = mesh_of(2, 2), TOKENS if "model" in manual else P("data")

    def call(q, k, v, bias):
        return attention(q, k, v, bias=bias)

    mapped = jax.shard_map(
        call, mesh=mesh, in_specs=(*[tokens] * 3, P()), out_specs=tokens, axis_names=manual
    )
    arrays = qkv() | {"bias": normal(19, 23)}
    placed = arrays | {name: jax.device_put(arrays[name], NamedSharding(mesh, TOKENS)) for name in "qkv"}
    actual = jax.jit(with_gradients(lambda q, k, v, bias: mapped(q, k, v, bias)))(placed)
    assert_alike(actual, jax.jit(with_gradients(call))(arrays))


def test_an_eager_call_keeps_the_sharding_of_q(axis_type):
    placed = jax.device_put(qkv(), NamedSharding(mesh_of(2, 2, axis_type), TOKENS))
    out = attention(**placed)
    assert out.sharding.is_equivalent_to(placed["q"].sharding, 4)
    assert_alike(out, attention(**qkv()))


@pytest.mark.parametrize("sharded", [True, False], ids=["by batch", "replicated"])
def test_shards_of_shard_map_drop_alike_only_where_their_data_is(sharded):
    arrays = {name: x.repeat(2, 0) for name, x in qkv(batch=1).items()}
    spec = P("data") if sharded else P()

    @partial(jax.shard_map, mesh=mesh_of(2, 2), in_specs=(spec, P()), out_specs=P("data"))
    def drop(arrays, key):
        return attention(**arrays, dropout_p=0.5, rng_state=key)

    first, second = np.split(np.asarray(jax.jit(drop)(arrays, jax.random.key(0))), 2)
    assert np.array_equal(first, second) != sharded


def test_a_key_that_varies_in_shard_map_is_used_as_it_is():
    arrays, keys = qkv(), jax.random.split(jax.random.key(0))

    def drop(arrays, keys):
        return attention(**arrays, dropout_p=0.5, rng_state=keys[0])

    mapped = jax.shard_map(drop, mesh=mesh_of(2, 2), in_specs=P("data"), out_specs=P("data"))
    assert_alike(
        jax.jit(mapped)(arrays, keys)[1:], drop({name: x[1:] for name, x in arrays.items()}, keys[1:])
    )


def untracked(kind, function):
    """Maps over the first axis of all arguments, in the ways in which JAX does not track what varies."""
    if kind == "pmap":
        return jax.pmap(function, devices=jax.devices("cpu")[:2])
    specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": False}
    return jax.jit(jax.shard_map(jax.vmap(function), mesh=mesh_of(2, 2), **specs))


@pytest.mark.parametrize("kind", ["pmap", "check_vma=False"])
@pytest.mark.parametrize("own_keys", [False, True], ids=["one key", "own keys"])
def test_untracked_shards_drop_differently_and_their_replicas_alike(kind, own_keys):
    arrays, key = qkv(2), jax.random.key(0)
    keys = jax.random.split(key) if own_keys else jax.numpy.stack([key, key])
    run = with_gradients(partial(attention, dropout_p=0.5))
    actual = untracked(kind, run)(arrays | {"rng_state": keys})
    used = keys if own_keys else jax.vmap(partial(jax.random.fold_in, key))(np.arange(2))
    expected = jax.jit(jax.vmap(run))(arrays | {"rng_state": used})
    assert_alike(actual, expected)
    for shard in actual[0].addressable_shards:
        assert_alike(shard.data, np.asarray(expected[0])[shard.index])


def test_the_compilation_cache_hits_for_the_same_call_alone(tmp_path):
    placed = jax.device_put(qkv(), NamedSharding(mesh_of(2, 2), TOKENS))
    expected = {causal: attention(**qkv(), causal=causal) for causal in (False, True)}
    entries, programs = [], []
    with persistent_cache(tmp_path):
        for causal in (False, False, True):
            jax.clear_caches()
            programs.append(jax.jit(partial(attention, causal=causal)).lower(**placed).compile())
            entries.append(len(list(tmp_path.glob("*-cache"))))
    assert entries == [1, 1, 2]
    assert_alike([program(**placed) for program in programs[1:]], list(expected.values()))


@contextmanager
def persistent_cache(folder):
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)
        compilation_cache.set_cache_dir(None)
        compilation_cache.reset_cache()


def test_export_of_a_sharded_call(axis_type):
    arrays, mesh = (
        qkv() | {"bias": normal(19, 23), "rng_state": jax.random.PRNGKey(0)},
        mesh_of(2, 2, axis_type),
    )
    specs = {name: NamedSharding(mesh, TOKENS if name in "qkv" else P()) for name in arrays}
    loaded = saved_and_loaded(with_gradients(dropping), jax.device_put(arrays, specs))
    jax.clear_caches()
    with jax.set_mesh(mesh):
        compiled = jax.jit(loaded).lower(jax.device_put(arrays, specs)).compile()
    assert "all-gather" not in compiled.as_text()
    assert_alike(compiled(jax.device_put(arrays, specs)), jax.jit(with_gradients(dropping))(arrays))


@pytest.mark.parametrize("where", ["one device", "shard_map"])
def test_a_launch_that_was_exported_runs_on_several_devices(where):
    mesh, expected = mesh_of(2, 2), attention(**qkv(), causal=True)
    placed = jax.device_put(qkv(), NamedSharding(mesh, TOKENS))

    def call(arrays):
        return attention(**arrays, causal=True)

    if where == "one device":
        loaded = saved_and_loaded(call, qkv())
    else:
        loaded = saved_and_loaded(jax.shard_map(call, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS), placed)
    assert_alike(jax.jit(loaded)(placed), expected)
