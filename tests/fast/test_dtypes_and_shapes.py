"""Each operation of the replay gives PyTorch's result or is refused, for any dtype, shape and number."""

import math
import random
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from pgtorch._fast.replay.composite import RULES
from pgtorch._fast.replay.elementwise import FORMULAS
from pgtorch._fast.replay.program import Program
from pgtorch._fast.replay.recorder import Recording
from pgtorch._runtime.recording import CannotReplay

NAN, INF = math.nan, math.inf
DTYPES = torch.float64, torch.float32, torch.int64, torch.bool
SHAPES = (3, 3), (3, 3), (3, 3), (3,), (), (0,), (3, 0)
ODD_REALS = 0.0, -0.0, 1.0, -1.0, 0.1, 0.5, 2.0, NAN, INF, -INF
ODD_INTEGERS = 0, -1, 2**24 + 1, 2**53 + 1, 2**60 + 1, -(2**60) - 3, 2**63 - 1
NUMBERS = 0, 1, 2, 3, -1, True, 0.0, 0.1, 0.5, -0.5, 1.0, 2.0, NAN, INF, -INF, 2**60 + 1, 2**63, 1e300

# Each form takes the ATen operation; tensors x, y and z; indices i and a mask m of x's shape; Python numbers a and b;
# an axis d; and a flag k.
UNARY = [lambda f, x, **_: f(x)]
TENSORS = [lambda f, x, y, **_: f(x, y)]
BINARY = [*TENSORS, lambda f, x, a, **_: f(x, a)]
TERNARY = [lambda f, x, y, z, **_: f(x, y, z)]
ALONG = [lambda f, x, d, k, **_: f(x, d, k)]
OVER = [lambda f, x, d, k, **_: f(x, [d], k), lambda f, x, k, **_: f(x, list(range(x.ndim)), k)]
GROUPS = {
    "clone zero neg abs sign sgn reciprocal sqrt rsqrt exp expm1 log log1p sin cos floor sigmoid tanh relu": UNARY,
    "isnan isinf isneginf logical_not": UNARY,
    "bitwise_not": [*UNARY, lambda f, m, **_: f(m)],
    "_to_copy": [lambda f, x, y, **_: f(x.nan_to_num(0, 0, 0), dtype=y.dtype)],  # no integer stands for NaN
    "copy": [lambda x, y, **_: x.clone().copy_(y.nan_to_num(0, 0, 0))],
    "fill": [lambda x, a, **_: x.clone().fill_(a)],
    "add sub rsub": [*BINARY, lambda f, x, y, a, **_: f(x, y, alpha=a)],
    "mul floor_divide remainder eq ne lt le gt ge clamp_min clamp_max": BINARY,
    "bitwise_and bitwise_or": [*BINARY, lambda f, m, i, **_: f(m, i)],
    "pow xlogy": [*BINARY, lambda f, x, a, **_: f(a, x)],
    "div": [*BINARY, lambda f, x, y, **_: f(x, y, rounding_mode="floor")],
    "maximum minimum hypot logical_and logical_or sigmoid_backward tanh_backward": TENSORS,
    "addcmul addcdiv": [lambda f, x, y, z, a, **_: f(x, y, z, value=a)],
    "lerp": [*TERNARY, lambda f, x, y, a, **_: f(x, y, a)],
    "clamp": [*TERNARY, lambda f, x, a, b, **_: f(x, a, b), lambda f, x, a, **_: f(x, None, a)],
    "threshold_backward": [lambda f, x, y, a, **_: f(x, y, a)],
    "where": [lambda f, m, x, y, **_: f(m, x, y), lambda f, m, x, a, **_: f(m, x, a)],
    "masked_fill": [lambda f, x, m, a, **_: f(x, m, a)],
    "nan_to_num": [*UNARY, lambda f, x, a, b, **_: f(x, a, b, a)],
    "sum mean": [*UNARY, *OVER, lambda f, x, y, **_: f(x.nan_to_num(0, 0, 0), dtype=y.dtype)],
    "cumsum": [lambda f, x, d, **_: f(x, d), lambda f, x, y, d, **_: f(x.nan_to_num(0, 0, 0), d, dtype=y.dtype)],
    "var std": [*UNARY, lambda f, x, d, a, k, **_: f(x, [d], correction=a, keepdim=k)],
    "linalg_vector_norm": [*UNARY, lambda f, x, a, d, k, **_: f(x, a, [d], k)],
    "any all max min argmax argmin": [*UNARY, *ALONG],
    "amax amin logsumexp": OVER,
    "_softmax _log_softmax": [lambda f, x, d, **_: f(x, d, False)],
    "_softmax_backward_data _log_softmax_backward_data": [lambda f, x, y, d, **_: f(x, y.expand_as(x), d, x.dtype)],
    "mm": [lambda f, x, y, **_: f(x, y.mT), lambda f, x, y, **_: f(x.mT, y)],
    "bmm": [lambda f, x, y, **_: f(x[None], y.mT[None])],
    "addmm": [lambda f, x, y, z, a, b, **_: f(x, y, z.mT, beta=a, alpha=b)],
    "mv": [lambda f, x, y, **_: f(x, y[0]), lambda f, x, y, **_: f(x.mT, y.mT[0]), lambda f, x, y, **_: f(x.mT, y)],
    "dot": [lambda f, x, y, **_: f(x.flatten(), y.flatten())],
    "_linalg_solve_ex": [lambda x, y, **_: torch.linalg.solve(x.nan_to_num(0, 0, 0) + 99 * torch.eye(3), y[0].tanh())],
    "gather": [lambda f, x, d, i, **_: f(x, d, i)],
    "take": [lambda f, x, i, **_: f(x, i - 1)],
    "index_select": [lambda f, x, d, i, **_: f(x, d, i.flatten())],
    "index": [lambda f, x, i, **_: f(x, [i - 1]), lambda f, x, i, **_: f(x, [i, i - 1])],
    "scatter": [lambda f, x, d, i, y, **_: f(x, d, i, y), lambda f, x, d, i, a, **_: f(x, d, i, a)],
    "scatter_add": [lambda f, x, d, i, y, **_: f(x, d, i, y)],
    "index_add": [lambda f, x, i, y, a, **_: f(x, 0, i.flatten()[:3], y, alpha=a)],
    "index_put _index_put_impl": [
        lambda f, x, i, y, **_: f(x, [i, i - 1], y, True),
        lambda f, x, i, y, k, **_: f(x, [torch.arange(3), i[0] - 1], y[0], k),  # no place is written twice
        lambda f, x, m, y, k, **_: f(x, [m], y.flatten()[0], k),
    ],
    "flip": [lambda f, x, d, **_: f(x, [d]), lambda f, x, **_: f(x, [])],
    "cat stack": [lambda f, x, y, d, **_: f([x, y], d)],
    "constant_pad_nd": [lambda f, x, a, **_: f(x, [2, -1], a)],
    "select_backward": [lambda f, x, **_: f(x, [2, *x.shape], 0, 1)],
    "slice_backward": [lambda f, x, **_: f(x, [2 * len(x), *x.shape[1:]], 0, 0, 2 * len(x), 2)],
}
FORMS = {name: forms for names, forms in GROUPS.items() for name in names.split()}


def tensor_of(rng, dtype, shape, odd):
    """Small numbers, of which a share `odd` is zero, huge or not finite. A matrix may be laid out by columns."""
    if dtype.is_floating_point:
        values = [rng.choice(ODD_REALS) if rng.random() < odd else rng.gauss(0, 2) for _ in range(math.prod(shape))]
    else:
        values = [
            rng.choice(ODD_INTEGERS) if rng.random() < odd else rng.choice([-3, -1, 1, 2, 5])
            for _ in range(math.prod(shape))
        ]
    tensor = torch.tensor([value > 0 for value in values] if dtype == torch.bool else values, dtype=dtype)
    return tensor.view(shape[::-1]).T if len(shape) == 2 and rng.random() < 0.3 else tensor.view(shape)


def tensors_of(rng, dtypes, shapes, odd):
    tensors = {name: tensor_of(rng, *kind, odd) for name, *kind in zip("xyz", dtypes, shapes, strict=True)}
    places = tensor_of(rng, torch.int64, shapes[0], 0) % (2 if odd < 0.5 else 4)
    return tensors | {"i": places, "m": tensor_of(rng, torch.bool, shapes[0], 0)}


def outcome(function):
    try:
        return tree_leaves(function())
    except CannotReplay:
        raise
    except Exception as error:
        return error


def agree(own, expected, tolerance):
    if isinstance(expected, Exception) or isinstance(own, Exception):
        assert isinstance(own, Exception) and isinstance(expected, Exception), (own, expected)
    elif tolerance and expected[0].is_floating_point():
        torch.testing.assert_close(own, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        torch.testing.assert_close(own, expected, rtol=0, atol=0, equal_nan=True)


def is_replayed(function, first, *later):
    """Record function(**first), and replay it on each of the `later` tensors. All must agree with PyTorch."""
    tensors, recorder = {name: tensor.clone() for name, tensor in first.items()}, Recording()

    def update():
        for tensor in tensors.values():
            tensor.copy_(tensor)  # so that it is not taken for a constant
        return function(**tensors)

    def eagerly(given):
        return outcome(lambda: function(**{name: tensors[name].clone().copy_(given[name]) for name in given}))

    expected, results = eagerly(first), outcome(partial(recorder.record, update))
    agree(results, expected, 0)
    if isinstance(expected, Exception):
        assert type(results) is type(expected) and str(results) == str(expected)
        return None
    assert [x.is_contiguous() for x in results] == [x.is_contiguous() for x in expected]
    recorder.undo()
    try:
        program = Program(recorder, results, [])
    except CannotReplay:
        return False
    program.run_first()
    is_single = any(tensor.dtype != torch.float64 for tensor in results if tensor.is_floating_point())
    is_single |= any(tensor.dtype == torch.float32 for tensor in tensors.values())
    for given in (first, *later):
        for name, tensor in tensors.items():
            tensor.copy_(given[name])
        agree(outcome(lambda: program.run(1) or results), eagerly(given), 1e-4 if is_single else 1e-11)
    return True


def is_replayed_at_random(rng, form, operation, dtypes, shapes, numbers):
    plain = {"a": rng.choice(numbers), "b": rng.choice(numbers), "d": rng.choice([0, -1]), "k": rng.random() < 0.5}
    tensors = [tensors_of(rng, dtypes, shapes, odd) for odd in (rng.choice([0, 0.3]), 0, 0.2, 0.6)]
    try:
        return is_replayed(partial(form, f=operation, **plain), *tensors)
    except Exception as error:
        raise AssertionError(f"{operation} on {dtypes}, {shapes} and {plain}") from error


def variants(name):
    """The operation, its form in place if it has one, and its form with `out`."""
    operation, in_place = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_", None)

    def with_out(*arguments, **options):
        return operation(*arguments, **options, out=torch.empty_like(operation(*arguments, **options)))

    return [operation, in_place or operation, with_out]


def test_every_operation_has_a_form():
    assert FORMS.keys() == FORMULAS.keys() | RULES.keys()


@pytest.mark.parametrize("name", FORMS)
def test_ordinary_float64_is_replayed(name):
    rng, ordinary = random.Random(name), ([torch.float64] * 3, [(3, 3)] * 3, [0.5, 2])
    replayed = [is_replayed_at_random(rng, form, variants(name)[0], *ordinary) for form in FORMS[name]]
    assert True in replayed and False not in replayed  # None is for what PyTorch itself refuses


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FORMS)
def test_anything_else_is_replayed_as_in_pytorch_or_refused(name):
    rng = random.Random(name)
    first, second = rng.sample(DTYPES, 2)  # only one mixture, since each compiles its own kernels
    for dtypes in [[dtype] * 3 for dtype in DTYPES] + [[first, second, second]]:
        for _ in range(6 * len(FORMS[name])):
            shape = rng.choice(SHAPES)
            shapes = [shape if rng.random() < 0.8 else () for _ in range(3)]
            is_replayed_at_random(rng, rng.choice(FORMS[name]), rng.choice(variants(name)), dtypes, shapes, NUMBERS)


def real(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: torch.where(x.clamp(max=0.1) > 0.1, 1, -1), real(0.3, dtype=torch.float32)),
        (lambda x: x == torch.tensor(0.1, dtype=torch.float64), real(0.1, dtype=torch.float32)),
        (lambda x: x == 2.0**24, torch.tensor([2**24 + 1])),
        (lambda x: torch.addmm(x, torch.eye(1).double(), torch.eye(1).double(), beta=0), real([NAN])),
        (lambda x: x.clamp(NAN, 1), real(0.5, 2)),
        (lambda x: x**2.0, torch.tensor([3])),
        (lambda x: x.sum(dtype=torch.long), real(0.6, 0.6)),
        (lambda x: x.sum(), torch.tensor([2**60, 1] * 9)),
        (lambda x: x @ x, torch.tensor([2**30 + 1, 1])),
        (lambda x: x.amin(), torch.tensor([True, False])),
        (lambda x: x.amin(), torch.tensor([-(2**63), 0])),
        (lambda x: x[:0].sum() + x.sum(), real(1, 2)),
        (lambda x: x[torch.zeros(0, dtype=torch.long)].sum() + x, real(1, 2)),
        (lambda x: torch.xlogy(2.0, x), real(3)),
        (lambda x: torch.xlogy(0.0, x), real(NAN)),
        (lambda x: x.softmax(0), torch.tensor(3.0, dtype=torch.float64)),
        (lambda x: x.softmax(0).view(-1), real([1, 2], [3, 5])),
        (lambda x: x.float().add(x.float(), alpha=x[0]), real(1, 2)),
    ],
)
def test_these_are_replayed_exactly(function, x):
    assert is_replayed(function, {"x": x})


@pytest.mark.parametrize("side", ["min", "max"])
def test_a_lone_bound_of_nan_is_refused_as_releases_of_pytorch_differ(side):
    assert is_replayed(lambda x: x.clamp(**{side: NAN}), {"x": real(0.5, 2)}) is False


def test_a_selection_that_is_empty_at_first_is_refused():
    assert is_replayed(lambda x: x[x > 5].sum(), {"x": real(1, 2)}, {"x": real(6, 2)}) is False


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_variance_of_nothing_is_refused():
    assert is_replayed(lambda x: x[:0].var(0, correction=-1), {"x": real(1, 2)}) is False


def test_a_whole_number_divided_by_zero_raises_as_in_pytorch():
    assert is_replayed(lambda x: 7 // x + 7 % x, {"x": torch.tensor([2])}, {"x": torch.tensor([0])})


@pytest.mark.parametrize(("dtype", "large"), [(torch.int32, 2**40), (torch.int64, 1e300), (torch.float32, 1e300)])
@pytest.mark.parametrize("fill", [torch.Tensor.__setitem__, torch.Tensor.masked_fill_])
def test_a_masked_assignment_that_overflows_raises_as_in_pytorch(fill, dtype, large):
    def function(x):
        fill(result := torch.zeros(2, dtype=dtype), torch.tensor([True, False]), x)
        return result

    later = torch.tensor(large, dtype=torch.int64 if isinstance(large, int) else torch.float64)
    assert is_replayed(function, {"x": torch.ones_like(later)}, {"x": later})


def test_a_tensor_that_cannot_be_recorded_is_refused():
    x = real(1, 2)
    with pytest.raises(CannotReplay, match="cannot be recorded"):
        Recording().record(lambda: x.to_sparse() * 2)


@pytest.mark.parametrize("rule", [lambda x: 1 / 0, lambda x: x.float(), lambda x: x[:1], lambda x: x + 1])
def test_a_wrong_rule_does_not_change_the_recorded_update(rule, monkeypatch):
    monkeypatch.setitem(RULES, "erf", rule)
    x = real(1, 2)
    torch.testing.assert_close(Recording().record(x.erf), real(math.erf(1), math.erf(2)))
