"""gloam.accelerate, against the same transformers model without it."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from unittest import mock

import accelerate
import peft
import pytest
import torch

import gloam
import reference
import tiny

pytestmark = pytest.mark.filterwarnings("error::gloam.FallbackWarning")

LENGTH = 37  # This is past index_topk, and is no whole number of pools.
ABSORBING = {"sparse_attention", "select_keys"}
EXPANDING = {"expanded_attention", "select_keys"}

Model = torch.nn.Module


# Each has one indexer and a layer that shares it. Experts and clamps would only add near ties.
LAYERS = {
    "glm_moe_dsa": dict(num_hidden_layers=2, first_k_dense_replace=2, index_topk_pattern="FS"),
    "glm5_next": dict(
        num_hidden_layers=3,
        layer_types=["deepseek_sparse_attention", "deepseek_sparse_attention", "linear_attention"],
        mlp_layer_types=["dense"] * 3,
        index_topk_pattern="FSF",
        swiglu_limit=100.0,
    ),
}


@pytest.fixture(params=LAYERS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.cache(
        lambda family: reference.load(tiny.write_model(family, tmp_path_factory.mktemp(family), **LAYERS[family]))
    )


@pytest.fixture
def plain(family, load):
    assert sum(name.endswith(".indexer") for name, _ in load(family).named_modules()) == 1
    return copy.deepcopy(load(family))


def with_lora(model: Model, name: str = "default", **settings) -> peft.PeftModel:
    torch.manual_seed(len(name))
    targets = ["kv_b_proj", "q_b_proj", "o_proj"]
    config = peft.LoraConfig(r=tiny.RANK, lora_alpha=tiny.ALPHA, target_modules=targets, **settings)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    for key, factor in model.named_parameters():
        if f".lora_B.{name}." in key:
            torch.nn.init.normal_(factor, std=0.1)
    return model.eval()


@contextlib.contextmanager
def gloam_operations() -> Iterator[set[str]]:
    """On leaving, the set holds the forward operations that ran."""
    names: set[str] = set()
    spies = {name: mock.Mock(wraps=getattr(torch.ops.gloam, name)) for name in ABSORBING | EXPANDING | {"kda"}}
    with mock.patch.multiple(torch.ops.gloam, **spies):
        yield names
    names |= {name for name, spy in spies.items() if spy.called}


def outcome(model: Model, ids: torch.Tensor, **options) -> dict[str, torch.Tensor]:
    """The logits of all but the padding, and the gradient of every parameter, frozen ones too."""
    model.requires_grad_().zero_grad()
    torch.manual_seed(0)  # Dropout draws from it.
    logits = model(input_ids=ids, **options).logits
    mask = options.get("attention_mask")
    real = mask.bool() if mask is not None and mask.ndim == 2 else torch.ones_like(ids, dtype=torch.bool)
    torch.nn.functional.cross_entropy(logits[real], ids.roll(-1, 1)[real]).backward()
    gradients = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}
    return {"logits": logits[real].detach()} | gradients


def without_ties(compute: Callable[[torch.Tensor], object], length: int = LENGTH) -> tuple[torch.Tensor, object]:
    def attempt(samples: list[tiny.Sample]) -> tuple[torch.Tensor, object]:
        ids = torch.tensor([sample["input_ids"] for sample in samples])
        with reference.Ties():
            return ids, compute(ids)

    return reference.without_ties(attempt, lengths=[length, length])[1]


def assert_same(found: dict, expected: dict, tolerance: float = 2e-4) -> None:
    """The tolerance is that of float32 sums in another order. A bypassed adapter is off by a tenth or more."""
    assert found.keys() == expected.keys()
    wrong = [name for name, right in expected.items() if not (found[name] - right).norm() <= tolerance * right.norm()]
    assert not wrong


def compare(fast: Model, plain: Model, operations: set[str], length: int = LENGTH, **options) -> dict:
    ids, expected = without_ties(lambda ids: outcome(plain, ids, **options), length)
    with gloam_operations() as ran:
        found = outcome(fast, ids, **options)
    has_kda = any(name.endswith("forget_gate") for name, _ in plain.named_modules())
    assert ran == (operations | {"kda"} if has_kda else operations)
    assert_same(found, expected)
    return found


def assert_handed_over(plain: Model, reason: str, **options) -> None:
    ids = torch.randint(tiny.VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    with gloam_operations() as ran, pytest.warns(gloam.FallbackWarning, match=reason):
        found = outcome(accelerated(plain), ids, **options)
    assert not ran
    assert_same(found, outcome(plain, ids, **options), tolerance=0)


def accelerated(plain: Model) -> Model:
    return gloam.accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize(("length", "operations"), [(LENGTH, ABSORBING), (3, EXPANDING), (12, EXPANDING)])
def test_logits_and_all_gradients_are_those_of_transformers(plain, length, operations):
    compare(accelerated(plain), plain, operations, length)


@pytest.mark.parametrize("state", ["active", "disabled", "merged", "unloaded"])
@pytest.mark.parametrize("order", ["peft first", "gloam first"])
def test_lora_acts_as_in_peft_in_every_state_and_order(plain, order, state):
    fast = gloam.accelerate(with_lora(copy.deepcopy(plain))) if order == "peft first" else with_lora(accelerated(plain))
    models = [fast, with_lora(plain)]
    with contextlib.ExitStack() as stack:
        for index, model in enumerate(models):
            if state == "disabled":
                stack.enter_context(model.disable_adapter())
            elif state == "merged":
                model.merge_adapter()
            elif state == "unloaded":
                models[index] = model.merge_and_unload()
        found = compare(*models, ABSORBING)
    moved = {name.split("kv_b_proj.")[1] for name, gradient in found.items() if "kv_b_proj" in name and gradient.any()}
    factors = {"lora_A.default.weight", "lora_B.default.weight"} if state == "active" else set()
    assert moved == factors | {"weight" if state == "unloaded" else "base_layer.weight"}


def test_two_adapters_at_once_act_as_in_peft(plain):
    plain = with_lora(with_lora(plain), "second", use_rslora=True)
    plain.base_model.set_adapter(["default", "second"])
    compare(accelerated(plain), plain, ABSORBING)


def with_dropout(model: Model) -> Model:
    return with_lora(model, lora_dropout=0.3).train()


def with_hook(model: Model) -> Model:
    for name, module in model.named_modules():
        if name.endswith("kv_b_proj"):
            module.register_forward_hook(lambda _module, _inputs, output: output.tanh())
    return model


def with_ia3(model: Model) -> Model:
    torch.manual_seed(0)
    config = peft.IA3Config(target_modules=["kv_b_proj"], feedforward_modules=[], init_ia3_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("family", ["glm_moe_dsa"])
@pytest.mark.parametrize(
    "change",
    [with_dropout, with_hook, with_ia3, lambda m: with_lora(m, use_dora=True), lambda m: with_lora(m, lora_bias=True)],
    ids=["dropout", "hook", "ia3", "dora", "bias"],
)
def test_an_up_projection_that_cannot_be_absorbed_is_called(plain, change):
    plain = change(plain)
    with pytest.warns(gloam.FallbackWarning, match="expanded form"):
        compare(accelerated(plain), plain, EXPANDING)


@pytest.mark.parametrize("family", ["glm_moe_dsa"])
def test_a_merged_adapter_that_is_then_disabled_takes_the_expanded_form(plain):
    fast, plain = with_lora(accelerated(plain)), with_lora(plain)
    fast.merge_adapter()
    with fast.disable_adapter(), plain.disable_adapter(), pytest.warns(gloam.FallbackWarning, match="expanded form"):
        compare(fast, plain, EXPANDING)


def padding(*stretches: tuple[int, int]) -> torch.Tensor:
    return torch.tensor([[int(begin <= column < end) for column in range(LENGTH)] for begin, end in stretches])


@pytest.mark.parametrize("stretches", [[(0, 30), (6, LENGTH)], [(2, 35), (0, 0)]], ids=["either side", "an empty row"])
def test_padded_rows_compute_what_transformers_does(plain, stretches):
    plain.set_attn_implementation("sdpa")  # Its masks leave no scores of padding that could look like ties.
    compare(accelerated(plain), plain, ABSORBING, attention_mask=padding(*stretches))


@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_start_again_mean_what_they_mean_to_transformers(plain, use_cache):
    positions = torch.cat([torch.arange(7), torch.arange(LENGTH - 7)])[None]
    compare(accelerated(plain), plain, ABSORBING, position_ids=positions, use_cache=use_cache)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_with_an_adapter_and_packing_keeps_the_gradients(plain, reentrant):
    plain = with_lora(plain).train()
    plain.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    positions = torch.cat([torch.arange(30), torch.arange(LENGTH - 30)])[None]
    compare(accelerated(plain), plain, ABSORBING, position_ids=positions)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16_is_as_near_to_float32_as_it_is_in_transformers(plain, autocast):
    exact = with_lora(plain)
    rounded = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).bfloat16()
    ids = torch.tensor([tiny.make_samples(0)[0]["input_ids"]])
    right = outcome(exact, ids)["logits"]
    with torch.autocast("cpu", enabled=autocast):
        found, theirs = (outcome(model, ids)["logits"] for model in (accelerated(rounded), rounded))
    # Rounding turns some choices of keys and experts, which moves single tokens far. The median leaves those out.
    assert (found - right).norm(dim=1).median() < 1.5 * (theirs - right).norm(dim=1).median()


def test_generation_continues_from_the_cache_that_gloam_filled(plain):
    plain.set_attn_implementation("sdpa")
    settings = dict(max_new_tokens=4, min_new_tokens=4, do_sample=False, pad_token_id=0, output_logits=True)

    def generate(model: Model, ids: torch.Tensor) -> dict:
        result = model.generate(ids, attention_mask=padding((0, 37), (5, 37)), return_dict_in_generate=True, **settings)
        return dict(enumerate(result.logits))

    ids, expected = without_ties(lambda ids: generate(plain, ids))
    with gloam_operations() as ran, pytest.warns(gloam.FallbackWarning, match="continues from a cache"):
        assert_same(generate(accelerated(plain), ids), expected)
    assert ran >= ABSORBING


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("glm_moe_dsa", dict(output_attentions=True), "attention weights"),
        ("glm_moe_dsa", dict(is_causal=False, attention_mask=padding((0, 30), (0, 37))), "not causal"),
        ("glm_moe_dsa", dict(attention_mask=torch.zeros(2, 1, LENGTH, LENGTH)), "not of the shape"),
        ("glm5_next", dict(attention_mask=1 - padding((4, 9), (0, 0))), "padding between tokens"),
        ("glm5_next", dict(cu_seq_lens_q=torch.tensor([0, 5, LENGTH])), "cu_seq_lens_q"),
    ],
)
def test_other_calls_go_to_transformers_aloud(plain, options, reason):
    try:
        outcome(copy.deepcopy(plain), torch.zeros(2, LENGTH, dtype=torch.long), **options)
    except RuntimeError as refusal:  # Not every release takes every such call.
        with (
            pytest.warns(gloam.FallbackWarning, match=reason),
            pytest.raises(RuntimeError, match=re.escape(str(refusal))),
        ):
            outcome(accelerated(plain), torch.zeros(2, LENGTH, dtype=torch.long), **options)
    else:
        assert_handed_over(plain, reason, **options)


@pytest.mark.parametrize("family", ["glm_moe_dsa"])
def test_other_precisions_go_to_transformers(plain):
    with torch.autocast("cpu", torch.float16):
        assert_handed_over(plain, "float16")
    assert_handed_over(plain.double(), "float64")


def test_attention_dropout_goes_to_transformers_only_in_training(glm):
    plain = reference.load(glm, attention_dropout=0.2)  # This model has experts, too.
    compare(accelerated(plain), plain, ABSORBING)
    assert_handed_over(plain.train(), "attention dropout")


@pytest.mark.parametrize("order", ["hooks first", "gloam first"])
def test_offloaded_weights_take_the_expanded_form_and_keep_the_logits(plain, order):
    with torch.no_grad():
        ids, expected = without_ties(lambda ids: plain(input_ids=ids).logits)
        offload = lambda model: accelerate.cpu_offload(model, "cpu")  # noqa: E731
        fast = gloam.accelerate(offload(plain)) if order == "hooks first" else offload(gloam.accelerate(plain))
        with gloam_operations() as ran, pytest.warns(gloam.FallbackWarning, match="expanded form"):
            assert_same({"logits": fast(input_ids=ids).logits}, {"logits": expected})
    assert ran >= EXPANDING


def test_a_copy_uses_its_own_weights_and_a_second_call_is_harmless(plain):
    original = gloam.accelerate(accelerated(plain))
    duplicate = copy.deepcopy(original)
    for parameter in original.parameters():
        torch.nn.init.zeros_(parameter)
    compare(duplicate, plain, ABSORBING)


def test_other_models_are_refused(llama):
    with pytest.raises(ValueError, match="LlamaForCausalLM is neither"):
        gloam.accelerate(reference.load(llama))


@pytest.mark.parametrize("family", ["glm_moe_dsa"])
def test_a_layer_that_something_else_has_patched_is_refused_and_nothing_changes(plain):
    plain.model.layers[1].self_attn.forward = print
    with pytest.raises(ValueError, match=r"model\.layers\.1\.self_attn: something else has replaced"):
        gloam.accelerate(plain)
    assert [name for name, module in plain.named_modules() if "forward" in vars(module)] == ["model.layers.1.self_attn"]


def test_pools_without_a_tail_are_refused(model):
    plain = reference.load(model("glm5_next"))
    plain.model.language_model.layers[1].self_attn.indexer.index_kpool_always_select_tail = False
    with pytest.raises(ValueError, match="index_kpool_always_select_tail"):
        gloam.accelerate(plain)


@pytest.mark.parametrize("release", ["5.170.0", "5.18.1", "6.0.0.dev0"])
def test_an_untested_transformers_leaves_the_model_as_it_is(glm, monkeypatch, release):
    plain = reference.load(glm)
    monkeypatch.setattr("gloam.releases.transformers.__version__", release)
    with pytest.warns(gloam.FallbackWarning, match=r"as it is\. It is tested with transformers 5\.17 and 5\.27"):
        assert gloam.accelerate(plain) is plain
    assert not [name for name, module in plain.named_modules() if "forward" in vars(module)]
