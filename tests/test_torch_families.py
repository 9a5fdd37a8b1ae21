"""Models of other families than Llama's, and layers that are not quite plain. torch's float model is the reference."""

import pytest
import torch
from checkpoints import tokens
from safetensors.torch import save_model
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import carver
from carver.torch import Linear, load, quantize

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
