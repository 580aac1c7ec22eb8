"""Score functions: what each runs as, and that it is right."""

import math
from random import Random

import pytest
import torch
import torch.nn.functional as F
from flex_oracle import arguments_of, assert_close, check, inputs, unfused
from flex_random import random_mask, random_score
from support import assert_same, refusal_of, with_gradients

from regard.flex_attention import create_block_mask, flex_attention
from regard.flex_attention._pointwise import POINTWISE

TOKENS = 40
TEXT = {"score_function", "score_floats", "score_integers"}


def captured(device):
    """tokens, table and pairs."""
    return [
        torch.randn(shape, device=device)
        for shape in ((2, 2, TOKENS), (2, 2 * TOKENS), (2, 2, TOKENS, TOKENS))
    ]


def test_random_functions_agree_with_the_oracle(backend, monkeypatch):
    name, device = backend
    monkeypatch.setenv("REGARD_BACKEND", name)
    dtype = torch.bfloat16 if name == "hopper" else torch.float32
    left = 40 if device == "cpu" else 3  # a GPU compiles each
    for seed in range(40):
        random = Random(seed)
        torch.manual_seed(seed)
        queries, keys = random.choice(((1, 140), (33, 70), (70, 33), (130, 130)))
        qkv = inputs(device, dtype, kv_heads=random.choice((1, 2)), queries=queries, keys=keys)
        score_mod, tensors = random_score(random, device)
        mask = (
            create_block_mask(random_mask(random, device), 2, 2, queries, keys, device)
            if seed % 3 == 0
            else None
        )
        if refusal := refusal_of(check, qkv, score_mod, mask, tensors, scale=random.choice((None, 0.1))):
            assert name == "hopper"
            assert "too long to compile" in refusal or "other terms of the score" in refusal
        elif (left := left - 1) == 0:
            break
    assert left == 0


SUMS = {
    "identity": (lambda s, b, h, i, j, *_: s, set()),
    "temperature": (lambda s, b, h, i, j, *_: -s / 0.7, {"scale"}),
    "cap": (lambda s, b, h, i, j, *_: 2 * torch.tanh(s / 2), {"softcap"}),
    "scaled cap": (lambda s, b, h, i, j, *_: (s * 0.3).tanh() * -2, {"scale", "softcap"}),
    "no score": (lambda s, b, h, i, j, t, *_: t[b, h, j], {"scale", "bias"}),
    "forgetting": (lambda s, b, h, i, j, t, *_: s + (t[b, h, i] - t[b, h, j]), {"bias"}),
    "query": (lambda s, b, h, i, j, t, *_: s + t[0, h, i].exp() + 1, set()),
    "hidden queries": (lambda s, b, h, i, j, t, *_: torch.where(i % 3 > 0, s + t[b, h, i], -math.inf), set()),
    "hidden keys": (lambda s, b, h, i, j, *_: s.masked_fill(j > i, -math.inf), {"relative_bias"}),
    "relative": (lambda s, b, h, i, j, _, t, __: s + t[h, j - i + TOKENS], {"relative_bias"}),
    "reversed": (lambda s, b, h, i, j, _, t, __: s + t[h, i - j + TOKENS], {"relative_bias"}),
    "wrapping": (lambda s, b, h, i, j, _, t, __: s + t[-1, i - j], {"relative_bias"}),
    "buckets": (
        lambda s, b, h, i, j, _, t, __: s + t[h, (i - j).abs().add(1).log().long()],
        {"relative_bias"},
    ),
    "alibi": (lambda s, b, h, i, j, *_: s - (i - j).abs() / 2 ** (h + 2), {"alibi_slopes"}),
    "signed alibi": (lambda s, b, h, i, j, *_: s + (j - i) * torch.exp2(-h - 2), {"relative_bias"}),
    "learned alibi": (lambda s, b, h, i, j, _, t, __: s + (i - j).abs() * t[h, 0] / 20, {"relative_bias"}),
    "dense": (lambda s, b, h, i, j, _, __, t: s + t[b, h, i, j], {"bias"}),
    "transposed": (lambda s, b, h, i, j, _, __, t: s - t[h, 0, j, i], {"bias"}),
    "all": (
        lambda s, b, h, i, j, t, u, v: (s.tanh() + t[b, h, i] + t[b, h, j] + u[h, i - j] + v[b, h, i, j]) / 2,
        TEXT | {"bias", "relative_bias"},
    ),
    "gate": (lambda s, b, h, i, j, t, *_: s * t[b, h, j].sigmoid(), TEXT),
    "outer product": (lambda s, b, h, i, j, t, *_: s + t[b, h, i] * t[b, h, j], TEXT),
    "hidden by a function": (lambda s, b, h, i, j, *_: torch.where((i * j) % 3 == 1, s, -math.inf), TEXT),
}


@pytest.mark.parametrize("name", SUMS)
def test_each_term_takes_its_option(device, monkeypatch, name):
    (score_mod, expected), qkv = SUMS[name], inputs(device, queries=TOKENS)
    tensors = [tensor.requires_grad_() for tensor in captured(device)]
    assert set(arguments_of(monkeypatch, *qkv, lambda *own: score_mod(*own, *tensors))) == expected
    check(qkv, score_mod, None, tensors)


def test_signed_alibi_needs_a_causal_mask(device, monkeypatch):
    for queries in (TOKENS, 3):

        def alibi(s, b, h, i, j, offset=TOKENS - queries):
            return s + (j - (i + offset)) * torch.exp2(-8 * (h + 1) / 4)

        mask = create_block_mask(
            lambda b, h, i, j, n=TOKENS - queries: i + n >= j, 1, 1, queries, TOKENS, device
        )
        qkv = inputs(device, queries=queries, keys=TOKENS)
        assert set(arguments_of(monkeypatch, *qkv, alibi, mask)) == {"causal", "alibi_slopes"}
        check(qkv, alibi, mask)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s - (i - j + 1).log(),
        lambda s, b, h, i, j: s / (i - j + 1).sqrt(),
    ],
    ids=["table", "function"],
)
@pytest.mark.parametrize(
    "mask_mod", [lambda b, h, i, j: i >= j, lambda b, h, i, j: (i >= j) & (j != 3)], ids=["band", "lists"]
)
def test_a_hidden_score_may_be_nan(backend, monkeypatch, score_mod, mask_mod):
    name, device = backend
    monkeypatch.setenv("REGARD_BACKEND", name)
    qkv = inputs(device, torch.bfloat16 if name == "hopper" else torch.float32)
    mask = create_block_mask(mask_mod, None, None, 150, 150, device)
    actual = with_gradients(lambda *qkv: flex_attention(*qkv, score_mod, mask), *qkv)
    expected = with_gradients(
        lambda *qkv: unfused(*qkv, lambda s, b, h, i, j: score_mod(s, b, h, i, j.minimum(i)), mask)[0],
        *(tensor.double() for tensor in qkv),
    )
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, qkv[0].dtype)


def test_a_choice_hides_nan(device):
    qkv = inputs(device, queries=TOKENS)

    def score_mod(s, b, h, i, j):
        return torch.where(i >= j, s / (i - j + 1).sqrt(), -math.inf)

    assert_close(flex_attention(*qkv, score_mod), unfused(*qkv, score_mod)[0])


def test_two_hidden_scores_sum_to_a_hidden_one():
    def score_mod(s, b, h, i, j):
        return torch.logaddexp(s.masked_fill(j > i, -math.inf), (2 * s).masked_fill(j > i + 2, -math.inf))

    qkv = inputs("cpu", queries=9)
    assert_close(flex_attention(*qkv, score_mod), unfused(*qkv, score_mod)[0])


def test_a_table_that_is_only_added_is_not_copied(device, monkeypatch):
    qkv, (_, table, pairs) = inputs(device, torch.bfloat16, queries=TOKENS), captured(device)
    pairs = pairs.bfloat16()
    arguments = arguments_of(
        monkeypatch, *qkv, lambda s, b, h, i, j: s + pairs[b][0][i][j] + table[h, j - i + TOKENS]
    )
    assert arguments["bias"].data_ptr() == pairs.data_ptr()
    assert arguments["relative_bias"].data_ptr() == table[0, 1:].data_ptr()


def test_a_querys_term_gets_zeros_for_a_gradient(device):
    shift = torch.randn(TOKENS, device=device, requires_grad=True)
    flex_attention(*inputs(device, queries=TOKENS), lambda s, b, h, i, j: s + shift[i]).sum().backward()
    assert_same(shift.grad, torch.zeros_like(shift))


EXPONENTIAL = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sinh", "cosh", "asinh", "atanh")
OTHER_FUNCTIONS = ("sqrt", "rsqrt", "erfc", "tan", "detach")
# Each on a real in (0.1, 0.9) that follows the score, and on integers of both tokens.
OPERATIONS = [
    *(lambda x, m, n, name=name: POINTWISE[name](x) for name in (*EXPONENTIAL, *OTHER_FUNCTIONS)),
    lambda x, m, n: (x + 1).acosh() + x**3 + x**0.3 + 2**x + x ** (n % 3) + (m % 4) ** (n % 3) / 9,
    lambda x, m, n: x + ((m / 4).round() + (m / 4).ceil() + (m / 4).trunc() + (m / 4).frac() + m.sign()) / 20,
    lambda x, m, n: (
        x + (m.fmod(-7) + (m / 2).fmod(3) + m % -5 + (m / 2) % 3 + (m / 2) // 3 + (m / 3).long()) / 20
    ),
    lambda x, m, n: x + ((m << 2) + (m >> n % 3) + (m | n) + (1 << n % 4)) / 200,
    lambda x, m, n: x * (torch.logical_xor(m, n % 2) + (m > 0)) + torch.logical_not(m) + (m < n).to(x.dtype),
    lambda x, m, n: (
        F.elu(x - 1) + F.mish(x) + F.logsigmoid(x) + F.gelu(x, approximate="tanh") + F.softplus(x, 3)
    ),
    lambda x, m, n: F.leaky_relu(x * m / 40) + F.relu(x * m / 40) + F.hardtanh(x * m / 4).detach(),
    lambda x, m, n: torch.logaddexp(x, m / 9) + torch.lerp(x, x * x, 0.25) + torch.add(x, x, alpha=2) + 1 / x,
    lambda x, m, n: x.where(m > 0, torch.full_like(x, 2)) + torch.max(x, (m > 9).type_as(x)) + x.new_ones(()),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_in_the_kernel(operation):
    def score_mod(s, b, h, i, j):
        return s + operation(0.5 + 0.4 * s.tanh(), 2 * i - 3 * j, i + j)

    check(inputs("cpu", queries=12), score_mod)


def in_the_kernel(function, x):
    """`function` of each element of `x`, and its derivative. With one key, `lse` is the score."""
    q, one = x.view(1, 1, -1, 1).clone().requires_grad_(), torch.ones(1, 1, 1, 1)
    _, lse = flex_attention(q, one, one, lambda s, *_: function(s), scale=1.0, return_lse=True)
    return lse.flatten(), torch.autograd.grad(lse.sum(), q)[0].flatten()


def spread(least, most, signs=(1, -1)):
    sizes = torch.logspace(math.log10(least), math.log10(most), 200)
    return torch.cat([sign * sizes for sign in signs])


SMALL_RESULTS = {
    "log1p": (torch.log1p, torch.cat([spread(1e-30, 1e30, [1]), spread(1e-30, 0.9999, [-1])])),
    "expm1": (torch.expm1, spread(1e-30, 80)),
    "softplus": (F.softplus, spread(1e-3, 80)),
    "logsigmoid": (F.logsigmoid, spread(1e-3, 80)),
    "log of sigmoid": (lambda x: x.sigmoid().log(), spread(1e-3, 80, [-1])),
    "silu": (F.silu, torch.cat([spread(2, 80), spread(1e3, 1e38)])),
    "mish": (F.mish, torch.cat([spread(1e-30, 1), spread(2, 80)])),
    "elu": (F.elu, torch.cat([spread(1e-30, 80), torch.zeros(1)])),
    "sinh": (torch.sinh, spread(1e-30, 80)),
    "cosh": (torch.cosh, spread(1e-30, 80)),
    "asinh": (torch.asinh, spread(1e-30, 1e30)),
    "acosh": (torch.acosh, 1 + spread(1e-6, 1e30, [1])),
    "atanh": (torch.atanh, spread(1e-30, 0.9999)),
    "erfc": (torch.erfc, spread(0.1, 9)),
    "logaddexp": (lambda x: torch.logaddexp(x, torch.zeros_like(x)), spread(1e-3, 80)),
    "clamp": (lambda x: x.clamp(-1, 1) + F.hardtanh(x, -2, 2), torch.tensor([-3, -1.5, 0.5, 2.0])),
}


@pytest.mark.parametrize("name", SMALL_RESULTS)
def test_small_results_keep_their_digits(name):
    function, x = SMALL_RESULTS[name]
    wide = x.double().requires_grad_()
    value = function(wide)
    # In float64, PyTorch's derivative of expm1 is the result plus 1, which has no digits left either.
    slope = wide.exp() if name == "expm1" else torch.autograd.grad(value.sum(), wide)[0]
    for actual, expected in zip(in_the_kernel(function, x), (value, slope), strict=True):
        torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: torch.log2(1 << n % 50).floor(),
        lambda n: torch.log2((2 << n % 18) - 1).floor(),
        lambda n: torch.log10(10 ** (n % 11)).ceil() + torch.log10(10 ** (n % 11)).floor(),
        lambda n: torch.exp2(n % 50).long() % 7,
        lambda n: (n + 100) ** 4 % 7 + 3 ** (n % 39) % 5 + (n % 4 - 1) ** (n % 5 - 2),
    ],
)
def test_whole_results_are_exact(function):
    q, i = torch.zeros(1, 1, 64, 1), torch.arange(64)
    _, lse = flex_attention(
        q, q[:, :, :1], q[:, :, :1], lambda s, b, h, i, j: function(i ^ j), return_lse=True
    )
    assert_same(lse.flatten(), function(i).float())


def hidden_by_finfo(s, b, h, i, j, *_):
    s = 2 * torch.tanh(s / 2) + j / 9
    return torch.where(i >= j, s, torch.finfo(s.dtype).min)


def branches_in_a_loop(s, b, h, i, j, *_):
    for key in range(TOKENS):  # each round uses `s` twice
        s = torch.where(j == key, s + key / 20, s)
    return s


IDIOMS = {
    "constant last index": lambda s, b, h, i, j, t, u, v: s * v[1, 0, (i + j) % 5, 3],
    "constant middle index": lambda s, b, h, i, j, t, u, v: s + t[b, -1, (i * j) % 7],
    "truth value subtracted": lambda s, b, h, i, j, *_: s - (i // 6 != j // 6).float(),
    "rounded index": lambda s, b, h, i, j, *_: s + ((j + 0.5).long() - i) / 3,
    "Python's types": lambda s, b, h, i, j, *_: +s + (j / 3).to(int) / 9 + (j % 3).to(bool),
    "tensor type": lambda s, b, h, i, j, *_: s + (j / 3).type(torch.LongTensor) / 9,
    "tensor type's name": lambda s, b, h, i, j, *_: s + (j / 3).type("torch.IntTensor") / 9,
    "rsub": lambda s, b, h, i, j, *_: torch.rsub(s, 1, alpha=2),
    "asinh at 0": lambda s, b, h, i, j, *_: (s - s.detach()).asinh(),
    "elu at 0": lambda s, b, h, i, j, t, *_: s + F.elu(t[b, h, j] - t[b, h, j].detach()),
    "unsigned overflow": lambda s, b, h, i, j, *_: (
        s + ~((7 * i).to(torch.uint8) - (5 * j).to(torch.uint8)) / 99
    ),
    "signed overflow": lambda s, b, h, i, j, *_: s * (i * j).to(torch.int8) / 99,
    "embedding": lambda s, b, h, i, j, t, u, v: s + F.embedding((i - j).abs(), u.T)[..., 1],
    "finfo": hidden_by_finfo,
    "loop": branches_in_a_loop,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms_agree_with_the_oracle(name):
    check(inputs("cpu", queries=TOKENS), IDIOMS[name], None, captured("cpu"))


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j, t: s + (t[j] - t[i]),
        lambda s, b, h, i, j, t: (s + (t[i] - t[j]).float()) / 2,
        lambda s, b, h, i, j, t: s * (t[i] - t[j]).cos(),
        lambda s, b, h, i, j, t: torch.where(t[i] >= t[j], s, -math.inf),
    ],
)
def test_float64_times_keep_their_differences(score_mod):
    times = 1.7e9 + torch.arange(TOKENS, dtype=torch.float64) / 4
    check(inputs("cpu", queries=TOKENS), score_mod, None, [times])


def test_a_learned_term_of_the_query_may_hide_its_row(device):
    qkv, gate = inputs(device, queries=TOKENS), torch.rand(TOKENS, device=device)
    gate[3] = 0
    padding = gate.log()
    gate.requires_grad_()
    for score_mod in (
        lambda s, b, h, i, j: s + gate[i].log(),
        lambda s, b, h, i, j: s + gate[i] + padding[i],
    ):
        assert_close(flex_attention(*qkv, score_mod), unfused(*qkv, score_mod)[0])


def test_rows_of_captured_tensors_unroll(device):
    places = torch.randn(TOKENS, 3, device=device)

    def by_rows(s, b, h, i, j, places):
        return s - (places[i] - places[j, :]).pow(2).mean() + torch.dot(places[i, 1:], places[j][..., :2])

    def spelled_out(s, b, h, i, j, places):
        return s - (places[i] - places[j]).pow(2).mean(-1) + (places[i][..., 1:] * places[j][..., :2]).sum(-1)

    def either(s, *rest):
        return (spelled_out if torch.is_tensor(s) else by_rows)(s, *rest)

    check(inputs(device, queries=TOKENS), either, None, [places])


def test_a_term_too_long_for_the_kernel_becomes_a_bias(device):
    qkv, rows = inputs(device, queries=TOKENS), torch.randn(TOKENS, 32, device=device) / 3
    with pytest.warns(UserWarning, match="dense bias"):
        out = flex_attention(*qkv, lambda s, b, h, i, j: s + torch.dot(rows[i], rows[j]))
    assert_close(out, unfused(*qkv, lambda s, b, h, i, j: s + rows @ rows.T)[0])
    with pytest.raises(NotImplementedError, match="at most 128"):
        flex_attention(*qkv, lambda s, b, h, i, j: s * torch.dot(rows[i], rows[j]))


def test_new_sizes_and_values_give_the_same_text(monkeypatch):
    def text(batch, heads, tokens, temperature):
        gate, table = torch.randn(batch, heads, tokens), torch.randn(heads, tokens + 1)

        def score_mod(s, b, h, i, j):
            return s / temperature * gate[b, h, j] + table[h, (i + j) % tokens] * (i - j).abs().log1p()

        return arguments_of(monkeypatch, *inputs("cpu", batch=batch, heads=heads, queries=tokens), score_mod)

    calls = [text(*case) for case in ((2, 3, 20, 0.5), (1, 1, 1, 1.0), (5, 5, 5, 5.0), (1, 2, 300, 2.5))]
    assert len({call["score_function"] for call in calls}) == 1


def test_present_values_count(device):
    qkv, (tokens, table, _), state = inputs(device, queries=TOKENS), captured(device), {"factor": 2.0}
    for score_mod in (
        lambda s, b, h, i, j: s * state["factor"] + tokens[b, h, j].sin() + (i - j).abs() * table[h, 0] / 9,
        lambda s, b, h, i, j: (s * state["factor"]).sin() * tokens[b, h, j].sin(),
    ):
        for change in (
            lambda: None,
            tokens.data.neg_,
            table.data.neg_,
            lambda: state.update(factor=-state["factor"]),
        ):
            change()
            assert_close(flex_attention(*qkv, score_mod), unfused(*qkv, score_mod)[0])


@pytest.mark.parametrize(
    "index", [lambda i, j: 9 * j - 99, lambda i, j: 9 * (i - j), lambda i, j: (i - 9) * j]
)
def test_an_index_out_of_range_stays_in_its_tensor(device, index):
    fenced = torch.full((3, 30), torch.nan, device=device)
    table, qkv = fenced[1, 10:20].normal_(), inputs(device, queries=TOKENS)
    for join in (torch.add, torch.mul):
        out = flex_attention(*qkv, lambda s, b, h, i, j, join=join: join(s, table[index(i, j)]))
        assert_close(
            out, unfused(*qkv, lambda s, b, h, i, j, join=join: join(s, table[index(i, j).clamp(-10, 9)]))[0]
        )


def test_the_default_type_changes_nothing():
    def score_mod(s, b, h, i, j):
        return s + j / 7 + torch.where(i > j, 0.123, 0.456)

    qkv = inputs("cpu", queries=300)
    torch.set_default_dtype(torch.bfloat16)
    try:
        out = flex_attention(*qkv, score_mod)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(out, unfused(*qkv, score_mod)[0])


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j, t: s * t[h].sin() * t[(i + j) % 2],
        lambda s, b, h, i, j, t: s + t[h] * (i - j).abs() / 9 + t[i % 2],
    ],
    ids=["function", "tables"],
)
def test_a_captured_tensor_has_a_gradient_under_vmap(score_mod):
    qkv, tables = inputs("cpu", queries=9), torch.randn(3, 2)

    def attend(table):
        return flex_attention(*qkv, lambda *own: score_mod(*own, table))

    looped = with_gradients(lambda tables: torch.stack([attend(table) for table in tables]), tables)
    for actual, expected in zip(with_gradients(torch.vmap(attend), tables), looped, strict=True):
        assert_close(actual, expected)


def test_captured_gradients_repeat(device, monkeypatch):
    monkeypatch.setenv("REGARD_DETERMINISTIC", "1")
    qkv, table = inputs(device, queries=300), torch.randn(2, 8, device=device, requires_grad=True)

    def gradient():
        out = flex_attention(*qkv, lambda s, b, h, i, j: s * table[h, j % 8] + table[h, (i - j) % 8])
        return torch.autograd.grad(out.square().sum(), table)

    assert_same(gradient(), gradient())


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, NotImplementedError, "a Python branch"),
        (lambda s, b, h, i, j: s + math.log(j), NotImplementedError, "as a Python number"),
        (lambda s, b, h, i, j: s + [1, 2][h], NotImplementedError, "as a Python number"),
        (lambda s, b, h, i, j: torch.digamma(s), NotImplementedError, "`digamma`"),
        (lambda s, b, h, i, j: s.cumsum(0), NotImplementedError, "`cumsum`"),
        (lambda s, b, h, i, j: s.round(decimals=1), NotImplementedError, "`round` with decimals"),
        (lambda s, b, h, i, j: s.atan(), NotImplementedError, "`atan` to a score"),
        (lambda s, b, h, i, j: Rounded.apply(s), NotImplementedError, "autograd.Function"),
        (lambda s, b, h, i, j: s.type("long tensor"), NotImplementedError, "`type"),
        (lambda s, b, h, i, j: torch.eye(4)[i] @ torch.ones(4), NotImplementedError, "`@`"),
        (lambda s, b, h, i, j: F.embedding(i, torch.eye(4), 0), NotImplementedError, "with padding_idx"),
        (lambda s, b, h, i, j: None, NotImplementedError, "NoneType"),
        (lambda s, b, h, i, j: s + torch.ones(3), ValueError, r"not shape \[3\]"),
        (lambda s, b, h, i, j: torch.ones(3)[s], IndexError, "by torch.float32"),
        (lambda s, b, h, i, j: torch.ones(3)[i, j], IndexError, "too many indices"),
        (lambda s, b, h, i, j: torch.ones(0)[i], IndexError, "an empty tensor"),
        (lambda s, b, h, i, j: torch.ones(3, device="meta")[i], ValueError, "a tensor on meta"),
    ],
)
def test_what_cannot_run_is_named(score_mod, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*inputs("cpu", queries=4), score_mod)
