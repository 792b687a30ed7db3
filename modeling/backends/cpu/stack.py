"""All layers of a Llama-style model as one `Program`. At a few tokens, Python would take as long as the kernels.

It calls the kernels of `layer.py` in the same order, and so gives the same bits. It takes no adapter and no gradient.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from modeling.backends.cpu import attention, kernels
from modeling.backends.cpu.layer import LINEARS
from modeling.families.table import family_of, window_of
from modeling.tree.batch import Batch
from modeling.tree.cache import PrefixCache
from quant.checks import floats, require
from quant.cpu.jit import LANES, float_bits, supported_isas
from quant.cpu.linear import CpuLinear
from quant.cpu.program import Argument, Call, Placeholder, Program
from quant.swap import Sibling

FEW_ROWS = 16  # below this, waking the other threads takes longer than a row kernel
X, ROWS, THREADS = Placeholder("x"), Placeholder("rows"), Placeholder("threads")
SCRATCH = NORMED, NARROW, RESULT, Q, K, MIXED = [
    Placeholder(name) for name in ("normed", "narrow", "result", "q", "k", "mixed")
]
LAYOUT = [Placeholder(name) for name in ("fresh", "slots", "ends", "positions")]


def is_stackable(decoder: PreTrainedModel) -> bool:
    """Returns whether every layer has the short way, with its siblings fused."""
    return family_of(decoder.config).cpu_fused and all(
        "forward" in vars(layer)
        and all(
            isinstance(layer.get_submodule(name), CpuLinear if name.endswith(("o_proj", "down_proj")) else Sibling)
            for name in LINEARS
        )
        for layer in decoder.layers
    )


class Stack:
    def __init__(self, decoder: PreTrainedModel, cache: PrefixCache, between_layers: Callable[[], None]) -> None:
        """`between_layers` may change torch's threads. It is called in passes of many rows, which take long."""
        self._decoder, self._config, self._between_layers = decoder, decoder.config, between_layers
        self._slots, self._dim = cache.capacity, decoder.layers[0].self_attn.head_dim
        self._width = 0  # of a row of scratch
        by_layer = []
        for layer in decoder.layers:
            self._calls = list[Call]()
            self._attention(layer, cache)
            self._mlp(layer)
            by_layer.append(self._calls)
        self._layers = [Program(calls) for calls in by_layer]
        self._whole = Program([call for calls in by_layer for call in calls])

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the states of the batch's tokens, whose keys and values go to their slots in the cache."""
        rows, config, layout = len(batch), self._config, batch.layout
        require(batch.slot_count <= self._slots, "the cache must have a row for each slot")
        x = floats(
            "the embeddings", self._decoder.embed_tokens(torch.from_numpy(batch.tokens)), rows, config.hidden_size
        )
        cos, sin = self._decoder.rotary_emb(x, torch.from_numpy(batch.positions)[None])
        scratch = torch.empty(len(SCRATCH), rows, self._width, dtype=torch.float32)
        tensors = {"x": x, "cos": floats("cos", cos, 1, rows, self._dim), "sin": floats("sin", sin, 1, rows, self._dim)}
        tensors |= {given.name: room for given, room in zip(SCRATCH, scratch, strict=True)}
        arrays = {"fresh": batch.fresh, "slots": layout.slots, "ends": layout.ends, "positions": layout.positions}
        arrays |= {"targets": batch.targets, "in_order": np.arange(rows)}
        arrays = {name: np.ascontiguousarray(array, np.int64) for name, array in arrays.items()}
        values = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        values |= {name: array.ctypes.data for name, array in arrays.items()}
        values |= {
            "rows": rows,
            "q_rows": rows * config.num_attention_heads,
            "k_rows": rows * config.num_key_value_heads,
        }
        for program in self._layers if rows >= FEW_ROWS else [self._whole]:
            self._between_layers()
            threads = torch.get_num_threads()
            program(values | {"threads": threads, "row_threads": threads if rows >= FEW_ROWS else 1})
        return self._decoder.norm(x)

    def _rows(self, builder: type, *arguments: Argument) -> None:
        self._calls.append((kernels.compiled(builder), Placeholder("row_threads"), arguments))

    def _norm(self, norm: nn.RMSNorm, x: Placeholder, out: Placeholder, rows: Placeholder = ROWS) -> None:
        eps, width = float_bits(self._config.rms_norm_eps), self._config.hidden_size if x is X else self._dim
        require(floats("a gain", norm.weight, width) is norm.weight and width % LANES == 0, "a gain must have no gaps")
        self._rows(kernels.Norm, x, norm.weight.data_ptr(), out, eps, rows, width)

    def _multiply(self, linear: CpuLinear, x: Placeholder, inputs: int, outputs: int) -> int:
        """Adds a matmul that writes to RESULT, and returns the stride of its rows."""
        require((linear.in_features, linear.out_features) == (inputs, outputs), "a layer must have its config's shape")
        if linear.bf16_inputs:
            self._rows(kernels.Narrow, x, x := NARROW, ROWS, linear.in_features)
        self._calls.append((linear.gemm, THREADS, linear.arguments(x, RESULT, ROWS)))
        self._width = max(self._width, linear.in_features, linear.padded_rows)
        return linear.padded_rows

    def _add(self, linear: CpuLinear, x: Placeholder, inputs: int) -> None:
        hidden = self._config.hidden_size
        self._rows(kernels.Add, RESULT, X, self._multiply(linear, x, inputs, hidden), ROWS, hidden)

    def _attention(self, layer: GradientCheckpointingLayer, cache: PrefixCache) -> None:
        own, heads, kv_heads = layer.self_attn, self._config.num_attention_heads, self._config.num_key_value_heads
        dim, q_width, kv_width = self._dim, heads * self._dim, kv_heads * self._dim
        require(dim % LANES == 0 and heads % kv_heads == 0, "heads must be a multiple of 16 wide, in equal groups")
        self._norm(layer.input_layernorm, X, NORMED)
        stride = self._multiply(own.q_proj.fused, NORMED, self._config.hidden_size, q_width + 2 * kv_width)
        for name, x, out, count in (("q", RESULT, Q, heads), ("k", RESULT + 4 * q_width, K, kv_heads)):
            if norm := getattr(own, f"{name}_norm", None):
                self._rows(kernels.Scatter, x, x := MIXED, Placeholder("in_order"), stride, ROWS, count * dim)
                self._norm(norm, x, x, Placeholder(f"{name}_rows"))
            sizes = count * dim if norm else stride, count * dim, count, ROWS, dim
            self._rows(kernels.Rotate, x, Placeholder("cos"), Placeholder("sin"), out, *sizes)
        pools = [cache.reserve((0, id(own), name), torch.empty(0, kv_heads, dim)) for name in "kv"]
        keys, values = (floats("a pool", pool, self._slots, kv_heads, dim).data_ptr() for pool in pools)
        self._rows(kernels.Scatter, K, keys, Placeholder("targets"), kv_width, ROWS, kv_width)
        self._rows(
            kernels.Scatter, RESULT + 4 * (q_width + kv_width), values, Placeholder("targets"), stride, ROWS, kv_width
        )
        window = window_of(own) or attention.NO_WINDOW
        arguments: list[Argument] = [Q, keys, values, MIXED, *LAYOUT, q_width, kv_width, kv_width, ROWS, window]
        kernel = attention.compiled(supported_isas()[0], heads, kv_heads, dim)
        self._calls.append((kernel, THREADS, [*arguments, float_bits(own.scaling)]))
        self._add(own.o_proj, MIXED, q_width)

    def _mlp(self, layer: GradientCheckpointingLayer) -> None:
        self._norm(layer.post_attention_layernorm, X, NORMED)
        width = layer.mlp.down_proj.in_features
        stride = self._multiply(layer.mlp.gate_proj.fused, NORMED, self._config.hidden_size, 2 * width)
        self._rows(kernels.Swiglu, RESULT, RESULT + 4 * width, MIXED, stride, stride, ROWS, width)
        self._add(layer.mlp.down_proj, MIXED, width)
