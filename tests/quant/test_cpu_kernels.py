import pytest
import torch

from quant.cpu.jit import supported_isas
from quant.cpu.linear import CpuBF16Linear, CpuFP4Linear
from quant.nvfp4 import FP4Weight, round_to_nearest
from tests.quant.test_nvfp4 import library_decode
from tests.support.tiny import relative_error

MODES = [(isa, isa == "avx512_bf16") for isa in supported_isas()]
every_mode = pytest.mark.parametrize(("isa", "bf16_inputs"), MODES)


def every_scale_and_code():
    scales = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8)[:, None]
    codes = torch.tensor([0x10 + 0x22 * pair for pair in range(8)], dtype=torch.uint8).repeat(len(scales), 1)
    return FP4Weight(codes, scales.view(torch.float8_e4m3fn), torch.tensor([2.0]))


@every_mode
def test_every_code_under_every_scale_byte_is_exact(isa, bf16_inputs):
    weight = every_scale_and_code()
    layer = CpuFP4Linear([weight], None, bf16_inputs, isa)
    assert torch.equal(layer(torch.eye(16)).T, library_decode(weight))
    assert torch.equal(torch.cat([layer(row[None]) for row in torch.eye(16)]).T, library_decode(weight))


@every_mode
@pytest.mark.parametrize(("n", "k"), [(40, 48), (200, 3104)])  # edge tiles; more than one chunk of columns
def test_matmuls_and_input_gradients_match_torch(isa, bf16_inputs, n, k):
    torch.manual_seed(0)
    dense, bias = torch.randn(n, k).bfloat16(), torch.randn(n)
    halves = [round_to_nearest(dense[:8]), round_to_nearest(2 * dense[8:])]  # unequal global scales
    layers = {
        CpuBF16Linear(dense, bias, bf16_inputs, isa): dense.float(),
        CpuFP4Linear(halves, bias, bf16_inputs, isa): torch.cat([library_decode(half) for half in halves]),
    }
    for layer, weight in layers.items():
        for rows in (1, 2, 3, 4, 5, 6, 7, 50):
            x, grad = (
                torch.randn(1, rows, k).bfloat16().float().requires_grad_(),
                torch.randn(1, rows, n).bfloat16().float(),
            )
            out = layer(x)
            assert relative_error(out, x @ weight.T + bias) < 1e-5
            assert relative_error(torch.autograd.grad(out, x, grad)[0], grad @ weight) < 1e-5


@every_mode
def test_a_row_does_not_depend_on_its_batch_or_on_the_threads(isa, bf16_inputs):
    layer, x = CpuFP4Linear([round_to_nearest(torch.randn(192, 64))], None, bf16_inputs, isa), torch.randn(23, 64)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(5)
        together = layer(x)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together, torch.cat([layer(row[None]) for row in x]))


def test_no_dense_copy_is_kept():
    layer = CpuFP4Linear([round_to_nearest(torch.randn(576, 576))], None, False)
    layer(torch.randn(40, 576, requires_grad=True)).sum().backward()
    held = [*layer.buffers(), *(value for value in vars(layer).values() if torch.is_tensor(value))]
    assert sum(tensor.nbytes for tensor in held) <= 0.29 * 2 * 576 * 576


def test_an_input_of_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match="expected 32"):
        CpuBF16Linear(torch.ones(4, 32), None, False)(torch.ones(2, 16))
