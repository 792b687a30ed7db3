import pytest
import torch
from compressed_tensors.compressors import unpack_fp4_from_uint8
from hypothesis import given
from hypothesis import strategies as st

from conf.errors import InputError
from modeling.backends.cpu.backend import CpuBackend
from quant import rounding
from quant.cpu.rounding import round_block
from quant.nvfp4 import MAGNITUDES, FP4Weight, round_to_nearest, round_values
from quant.quantize import dense_layers, quantize
from tests.support import tiny

ROUND = CpuBackend().round_block


def library_decode(weight):
    values = unpack_fp4_from_uint8(weight.packed, *weight.shape, dtype=torch.float32)
    return values * weight.scale.float().repeat_interleave(16, 1) / weight.global_scale


def test_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.0])
    assert round_values(ties).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert round_values(-ties).tolist() == [0, -1, -1, -2, -2, -4, -4, -6]


@given(st.floats(-8, 8, width=32))
def test_values_round_to_the_nearest_on_the_grid(x):
    nearest = min(abs(abs(x) - magnitude) for magnitude in MAGNITUDES)
    assert abs(round_values(torch.tensor([x])).item() - x) == pytest.approx(nearest, abs=1e-6)


@given(st.integers(0, 1000), st.sampled_from([1e-5, 0.02, 300.0]))
def test_packing_agrees_with_compressed_tensors_at_any_size_of_weight(seed, size):
    weight = torch.randn(5, 48, generator=torch.Generator().manual_seed(seed)) * size
    packed = round_to_nearest(weight)
    torch.testing.assert_close(packed.expand(), library_decode(packed), rtol=1e-6, atol=0)
    assert tiny.relative_error(packed.expand(), weight) < 0.15


def test_zero_weights_stay_zero():
    assert round_to_nearest(torch.zeros(2, 32)).expand().tolist() == torch.zeros(2, 32).tolist()


def test_codes_are_computed_against_the_stored_scale():
    weight = torch.zeros(1, 32)
    weight[0, 0] = 2688  # so that the global scale is 1
    weight[0, 16:18] = torch.tensor([6 * 17, 41])  # the scale 17 is halfway between 16 and 18, and is stored as 16
    assert round_to_nearest(weight).expand()[0, 16:18].tolist() == [96, 48]  # 41 / 17 would have rounded to 2


def test_each_calibration_step_lowers_the_error_on_new_inputs():
    torch.manual_seed(0)
    mixing = torch.randn(320, 320) * torch.logspace(0, -2, 320)[:, None]
    seen, unseen, weight = torch.randn(4000, 320) @ mixing, torch.randn(1000, 320) @ mixing, torch.randn(96, 320)
    nearest, search, gptq = (
        tiny.relative_error(unseen @ library_decode(packed).T, unseen @ weight.T)
        for packed in (
            round_to_nearest(weight),
            *(f(weight, seen.T @ seen, ROUND) for f in (rounding.search, rounding.gptq)),
        )
    )
    assert search < 0.92 * nearest
    assert gptq < 0.7 * search


@pytest.mark.parametrize("method", [rounding.search, rounding.gptq])
def test_a_layer_whose_inputs_are_all_zero_still_quantises(method):
    weight = torch.randn(8, 32)
    assert tiny.relative_error(method(weight, torch.zeros(32, 32), ROUND).expand(), weight) < 0.15


def test_layers_that_servers_fuse_share_one_global_scale():
    model = tiny.model()
    model.model.layers[0].mlp.gate_proj.weight.data *= 2
    weights = quantize(model, None, ["nearest"], [], CpuBackend())["nearest"]
    scale = {name.rpartition(".")[2]: w.global_scale.item() for name, w in weights.items() if ".0." in name}
    assert scale["gate_proj"] == scale["up_proj"] != scale["down_proj"]
    assert scale["q_proj"] == scale["k_proj"] == scale["v_proj"]
    assert all(isinstance(weight, FP4Weight) for weight in weights.values())


def test_layers_that_cannot_or_should_not_be_quantised_are_named():
    reasons = dense_layers(tiny.model(intermediate_size=232), ["layers.1.self_attn.q_proj"])
    assert "232" in reasons["model.layers.0.mlp.down_proj"]
    assert "fused" in reasons["model.layers.1.self_attn.v_proj"]
    assert len(reasons) == 5
    with pytest.raises(InputError, match="no layer matches 'layers.7'"):
        dense_layers(tiny.model(), ["layers.7"])


def test_the_rounding_kernel_does_what_torch_does():
    torch.manual_seed(0)
    block, mix = 8 * torch.randn(16, 320), torch.randn(16, 16)
    others = 2.0 ** torch.arange(5)[:, None].expand(5, 320) * 0.75, mix @ mix.T, 0.2 * mix
    (values, scale), (expected, best) = (
        round_block(ours := block.clone(), *others),
        rounding.round_block(block, *others),
    )
    assert torch.equal(scale, best) and torch.equal(values, expected) and len(scale.unique()) > 1
    torch.testing.assert_close(ours, block)
