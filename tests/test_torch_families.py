"""Models of other families than Llama's, and layers that are not quite plain. torch's float model is the reference."""

import pytest
import torch
from checkpoints import fp4, gptq, tokens
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import carver
from carver.torch import Linear, from_pretrained, load, quantize

X = tokens(3, 64, dtype=torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, wanted):
    """Within what rounding to int8 explains."""
    assert (actual - wanted).norm() < 0.02 * wanted.norm()


COMPUTED = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruned weight": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "pruned bias": lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
    "parametrized": parametrizations.weight_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_computed_weight_is_rounded_as_it_is_now_and_loads_back(kind):
    trained, model, fresh = (nn.Sequential(COMPUTED[kind](nn.Linear(64, 16))).eval() for _ in range(3))
    model.load_state_dict(trained.state_dict())
    assert_near(quantize(model, "int8")(X), trained(X))
    assert torch.equal(load(fresh, model.state_dict())(X), model(X))


def test_a_layer_with_a_forward_or_tensors_of_its_own_stays():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    model[0].forward = lambda x: nn.Linear.forward(model[0], x) + model[1].shift
    model[1].shift = nn.Parameter(torch.ones(64))
    wanted = model(X)
    assert_near(quantize(model, "int8")(X), wanted)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear, Linear]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")  # within forward mode
def test_forward_mode_is_refused_and_not_given_a_tangent_of_zero():
    layer = quantize(nn.Linear(64, 8))
    with pytest.raises(carver.Unsupported, match="forward-mode"):
        torch.func.jvp(layer, (X,), (X,))
    with forward_ad.dual_level(), pytest.raises(carver.Unsupported, match="forward-mode"):
        layer(forward_ad.make_dual(X, X))


def test_a_cast_of_the_weight_leaves_the_layer_as_it_was():
    layer = quantize(nn.Linear(64, 8).half())
    before = layer(X.half())
    assert layer.weight.float().dequantize().dtype == torch.float32
    assert layer.weight.to("meta").device.type == "meta"
    assert torch.equal(layer(X.half()), before)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda layer: layer.weight.T,
        lambda layer: 2 * layer.weight,
        lambda layer: layer.weight[0],
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 64))),
        lambda layer: layer(X.to_sparse()),
    ],
)
def test_what_only_a_float_layer_can_do_is_refused(misuse):
    layer = quantize(dense := nn.Linear(64, 8), "int8")
    with pytest.raises(carver.CarverError, match="tensor"):
        misuse(layer)
    assert not hasattr(layer.weight, "data")
    assert_near(layer(X), dense(X))


def pair(tied=False):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    model[2].weight = model[0 if tied else 2].weight
    return model


def test_tied_layers_go_through_safetensors_save_model(tmp_path):
    save_model(model := quantize(pair(tied=True)), tmp_path / "model.safetensors")
    assert torch.equal(load(pair(tied=True), tmp_path)(X), model(X))


def test_a_model_that_was_made_in_inference_mode_loads():
    with torch.inference_mode():
        model = pair()
    load(model, (source := quantize(pair())).state_dict())
    with torch.no_grad():
        assert torch.equal(model(X), source(X))


def test_float_weights_are_not_passed_over_for_a_quantized_layer():
    before = (model := quantize(pair()))(X)
    with pytest.raises(carver.InvalidArgument, match="0: its weight is stored as floats"):
        load(model, pair().state_dict(), strict=False)
    assert torch.equal(model(X), before)


SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQUENCES = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
FAMILIES = {
    "gpt_neox": ("CausalLM", {}),
    "mixtral": ("CausalLM", {"num_key_value_heads": 2, "num_local_experts": 11}),
    "nomic_bert": ("MaskedLM", {}),
    "marian": ("Seq2SeqLM", {**SEQUENCES, "decoder_vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 0}),
    "t5": ("Seq2SeqLM", {"d_ff": 64, "num_decoder_layers": 1}),
}


def small(family):
    import transformers

    task, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=torch.float32).eval()


@torch.no_grad()
def logits(model):
    ids = torch.tensor([[1, 5, 9, 3]])
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


@pytest.mark.parametrize("family", ["gpt_neox", "mixtral", "nomic_bert", "marian"])
def test_what_save_pretrained_writes_loads_back(tmp_path, family):
    wanted = logits(model := small(family))
    quantize(model, "int8").save_pretrained(tmp_path)
    assert_near(logits(from_pretrained(tmp_path, dtype=torch.float32)), wanted)


def with_gptq(folder, model, name, stored_name, prefix=""):
    """Save the model as transformers does, with one layer in GPTQ's layout, and return the config."""
    layer = gptq(*(weight := model.get_submodule(name).weight).shape)
    weight.data = layer.weights.float()
    model.save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors") | layer.under(stored_name)
    del tensors[f"{stored_name}.weight"]
    save_file({key.removeprefix(prefix): tensor.clone() for key, tensor in tensors.items()}, file)
    return layer.config


@pytest.mark.parametrize(
    ("family", "name", "stored_name", "prefix"),
    [
        ("gpt_neox", "lm_head", "embed_out", ""),
        ("mixtral", "model.layers.0.self_attn.o_proj", "model.layers.0.self_attn.o_proj", "model."),
    ],
)
def test_a_checkpoint_has_the_names_that_transformers_saves(tmp_path, family, name, stored_name, prefix):
    config = with_gptq(tmp_path, model := small(family), name, stored_name, prefix)
    torch.testing.assert_close(logits(load(small(family), tmp_path, config=config)), logits(model))


def test_quantized_experts_that_transformers_would_stack_are_refused():
    layer = gptq(64, 32)
    with pytest.raises(carver.Unsupported, match=r"experts\.0\.w1 is quantized"):
        load(small("mixtral"), layer.under("model.layers.0.block_sparse_moe.experts.0.w1"), config=layer.config)


def test_what_transformers_keeps_in_float32_stays_so(tmp_path):
    (dense := small("t5")).save_pretrained(tmp_path)
    model = quantize(type(dense).from_pretrained(tmp_path, dtype=torch.float16), "int8")
    assert_near(logits(model), logits(dense))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    with pytest.raises(carver.InvalidArgument, match="dtype must be"):
        from_pretrained(tmp_path, dtype="auto")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weight_global_scale", torch.Tensor.bool, "must be float16"),
        ("weight_packed", torch.Tensor.to_sparse, "sparse"),
    ],
)
def test_a_tensor_of_the_wrong_kind_is_refused(name, damage, message):
    layer = fp4(8, 64, 16)
    with pytest.raises(carver.InvalidArgument, match=message):
        load(nn.Linear(64, 8, False), layer.tensors | {name: damage(layer.tensors[name])}, config=layer.config)
