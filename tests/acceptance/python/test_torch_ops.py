"""torch.ops.gloam, against the definitions in float64 and against torch's own checks of an operator."""

from itertools import accumulate, pairwise

import pytest
import torch

import gloam  # noqa: F401  # It registers the operations.

ops = torch.ops.gloam

LENGTHS = [70, 1, 3, 19]
BORDERS = [0, *accumulate(LENGTHS)]
SAMPLES = [slice(*pair) for pair in pairwise(BORDERS)]
CU_SEQLENS = torch.tensor(BORDERS, dtype=torch.int32)
TOKENS, HEADS, SLOTS, SCALE = BORDERS[-1], 3, 5, 0.3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaves(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(TOKENS, *shape).to(dtype).requires_grad_() for shape in shapes]


def as_selection(rows: list[list[int]], width: int) -> torch.Tensor:
    return torch.tensor([sorted(row) + [-1] * (width - len(row)) for row in rows], dtype=torch.int32)


def random_selection() -> torch.Tensor:
    return as_selection([torch.randperm(p + 1)[:SLOTS].tolist() for n in LENGTHS for p in range(n)], SLOTS)


def attention_arguments(name: str, dtype: torch.dtype = torch.float32, selects: bool = True) -> list:
    shapes = [(HEADS, 24), (HEADS, 8), (32,)] if name == "sparse_attention" else [(HEADS, 24), (HEADS, 24), (HEADS, 40)]
    return [*leaves(dtype, *shapes), random_selection() if selects else None, CU_SEQLENS, SCALE]


def kda_arguments(dtype: torch.dtype = torch.float32) -> list:
    queries, keys, values = leaves(dtype, (HEADS, 16), (HEADS, 16), (HEADS, 24))
    keys = torch.nn.functional.normalize(keys.detach(), dim=2).requires_grad_()
    log_decays, strengths = -torch.rand(TOKENS, HEADS, 16), torch.rand(TOKENS, HEADS)
    return [queries, keys, values, log_decays.requires_grad_(), strengths.requires_grad_(), CU_SEQLENS]


def indexer_arguments(pool_size: int) -> list:
    """Small whole numbers make every score exact, and many of them ties."""
    pools = sum(length // pool_size for length in LENGTHS)
    shapes = [(TOKENS, HEADS, 8), (TOKENS, HEADS), (pools, 8)]
    tensors = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in shapes]
    return [*tensors, CU_SEQLENS, SLOTS, pool_size]


def plain_expanded_attention(queries, keys, values, selection, _, scale):
    rows = []
    for sample in SAMPLES:
        for position, row in enumerate(range(sample.start, sample.stop)):
            chosen = torch.arange(position + 1) if selection is None else selection[row][selection[row] >= 0]
            weights = (torch.einsum("hd,khd->hk", queries[row], keys[sample][chosen]) * scale).softmax(1)
            rows.append(torch.einsum("hk,khd->hd", weights, values[sample][chosen]))
    return torch.stack(rows)


def plain_sparse_attention(queries, tails, keys, *rest):
    keys = keys[:, None].expand(-1, HEADS, -1)
    return plain_expanded_attention(torch.cat([queries, tails], 2), keys, keys[..., : queries.shape[2]], *rest)


def plain_kda(queries, keys, values, log_decays, strengths, _):
    rows, states = [], []
    for sample in SAMPLES:
        state = values.new_zeros(HEADS, keys.shape[2], values.shape[2])
        for row in range(sample.start, sample.stop):
            state = state * log_decays[row, :, :, None].exp()
            update = strengths[row, :, None] * (values[row] - torch.einsum("hkv,hk->hv", state, keys[row]))
            state = state + keys[row, :, :, None] * update[:, None]
            rows.append(torch.einsum("hkv,hk->hv", state, queries[row]))
        states.append(state)
    return torch.stack(rows), torch.stack(states)


def results_and_gradients(function, arguments: list) -> list[torch.Tensor]:
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    random = torch.Generator().manual_seed(1)
    incoming = [torch.randn(result.shape, generator=random).bfloat16().to(result.dtype) for result in results]
    inputs = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
    return [*results, *torch.autograd.grad(results, inputs, incoming)]


def assert_as_defined(operation, definition, arguments: list) -> None:
    """The tolerance is a few roundings of the inputs' type, and some tens of float32's for the longer sums."""
    tolerance = max(4 * torch.finfo(arguments[0].dtype).eps, 1e-5)
    exact = [x.detach().double().requires_grad_() if getattr(x, "requires_grad", False) else x for x in arguments]
    expected = results_and_gradients(definition, exact)
    for found, right in zip(results_and_gradients(operation, arguments), expected, strict=True):
        assert (found - right).norm() <= tolerance * right.norm()


TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
FORMS = {"sparse_attention": plain_sparse_attention, "expanded_attention": plain_expanded_attention}


@TYPES
@pytest.mark.parametrize("selects", [True, False], ids=["selected", "causal"])
@pytest.mark.parametrize("name", FORMS)
def test_attention_and_its_gradients_are_as_defined(name, selects, dtype):
    assert_as_defined(getattr(ops, name), FORMS[name], attention_arguments(name, dtype, selects))


@TYPES
def test_kda_its_last_states_and_their_gradients_are_as_defined(dtype):
    assert_as_defined(ops.kda, plain_kda, kda_arguments(dtype))


@pytest.mark.parametrize("size", [1, 4])
def test_selection_takes_the_best_whole_pools_and_the_tail(size):
    queries, weights, keys, *_ = arguments = indexer_arguments(size)
    rows = []
    for sample, own_keys in zip(SAMPLES, keys.split([length // size for length in LENGTHS]), strict=True):
        scores = torch.einsum("qh,qhk->qk", weights[sample], (queries[sample] @ own_keys.T).relu())
        for seen, row in enumerate(scores, 1):
            best = row[: seen // size].argsort(descending=True, stable=True)[:SLOTS].tolist()
            rows.append([pool * size + i for pool in best for i in range(size)] + list(range(seen - seen % size, seen)))
    assert ops.select_keys(*arguments).equal(as_selection(rows, (SLOTS + 1) * size - 1))


CALLS = {
    "sparse_attention": lambda: attention_arguments("sparse_attention"),
    "expanded_attention": lambda: attention_arguments("expanded_attention"),
    "select_keys": lambda: indexer_arguments(4),
    "kda": kda_arguments,
}


@pytest.mark.parametrize("name", CALLS)
def test_each_operation_passes_opcheck(name):
    assert set(torch.library.opcheck(getattr(ops, name).default, CALLS[name]()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["sparse_attention", "expanded_attention", "kda"])
def test_each_backward_operation_passes_opcheck(name):
    arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in CALLS[name]()]
    results = getattr(ops, name)(*arguments)
    arguments = [*(results if isinstance(results, tuple) else [results]), *arguments]
    assert set(torch.library.opcheck(getattr(ops, f"{name}_backward").default, arguments).values()) == {"SUCCESS"}


def test_a_second_derivative_is_refused():
    arguments = attention_arguments("sparse_attention")
    (gradient,) = torch.autograd.grad(ops.sparse_attention(*arguments).sum(), arguments[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def with_row(row: list[int]) -> torch.Tensor:
    selection = random_selection()
    selection[9] = torch.tensor(row)
    return selection


@pytest.mark.parametrize(
    ("name", "index", "wrong", "message"),
    [
        ("sparse_attention", 0, torch.zeros(TOKENS, HEADS, 24).half(), "float32 or bfloat16"),
        ("sparse_attention", 1, torch.zeros(TOKENS, HEADS, 8).bfloat16(), "one type"),
        ("sparse_attention", 2, torch.zeros(TOKENS, 31), "do not fit"),
        ("sparse_attention", 2, torch.zeros(TOKENS - 1, 32), "93 queries and 92 keys"),
        ("sparse_attention", 3, with_row([0, 1, 2, 3, 10]), "query 9 is not an ascending list"),
        ("sparse_attention", 3, with_row([1, 0, 2, 3, 4]), "query 9 is not an ascending list"),
        ("sparse_attention", 3, with_row([0, -1, 2, -1, -1]), "positions first"),
        ("sparse_attention", 3, random_selection().long(), "int32 selection"),
        ("sparse_attention", 4, torch.tensor([0, TOKENS + 1]), "from 0 to the 93 tokens"),
        ("sparse_attention", 4, torch.tensor([0, 5, 5, TOKENS]), "rise strictly"),
        ("sparse_attention", 4, torch.tensor([0.0, TOKENS]), "int32 or int64"),
        ("expanded_attention", 1, torch.zeros(TOKENS, 0, 24), "no heads"),
        ("select_keys", 1, torch.zeros(2, HEADS), "do not fit"),
        ("select_keys", 2, torch.zeros(TOKENS, 8), "21 whole pools of 4"),
        ("select_keys", 4, 0, "0 slots"),
        ("select_keys", 5, 0, "pool_size must be positive"),
        ("kda", 3, torch.zeros(TOKENS, HEADS, 16).bfloat16(), "float32 log decays"),
        ("kda", 4, torch.zeros(TOKENS, HEADS + 1), "do not fit"),
    ],
)
def test_a_wrong_argument_is_named(name, index, wrong, message):
    arguments = CALLS[name]()
    arguments[index] = wrong
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(*arguments)
