"""`python -m benchmarks.steps`: what a decode step of the CUDA backend costs the host. It needs no GPU.

The engine, the cache and the copies into the graph's buffers are real. The graph and the sampler do nothing.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
import transformers
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import seconds
from conf.schema import ChatSettings, EngineSettings, ModelSettings
from modeling.backends.base import Forward
from modeling.backends.cuda.graphs import Buckets, Graphs
from modeling.backends.cuda.inputs import Inputs, KernelAttention, Loaded
from modeling.backends.cuda.interpreted import InterpretedBackend
from modeling.backends.cuda.stack import Stack
from modeling.backends.sampling import Choice, Draw
from modeling.bench.subjects import random_model
from modeling.folder.source import open_source
from modeling.kinds.chat.engine import Engine
from modeling.kinds.chat.loading import load_chat
from modeling.kinds.chat.request import ChatRequest
from modeling.network.loading import place
from modeling.tree.attention import Attention, Heads
from modeling.tree.batch import Batch
from modeling.tree.branches import Branches
from modeling.tree.cache import PrefixCache
from modeling.tree.decoder import Decoder
from modeling.tree.packing import pack

REPLIES, CONTEXTS, STEPS = 32, (128, 2048), 600  # the steps include two new layouts


class Idle:
    """Stands in for the fused layers."""

    def __init__(self, decoder: Decoder) -> None:
        self._states = torch.zeros(1 << 14, decoder.module.config.hidden_size, dtype=decoder.dtype)

    def __call__(self, batch: Batch) -> Tensor:
        return self._states[: len(batch)]

    def compute(self, loaded: Loaded) -> Tensor:
        return self._states


class HostOnly(InterpretedBackend):
    buckets: ClassVar = Buckets()

    def attention(self, heads: Heads, engine: EngineSettings) -> Attention:
        return KernelAttention(heads, self.device)

    def stack(self, decoder: Decoder, cache: PrefixCache | None, *_: object) -> Forward:
        idle: Any = Idle(decoder)
        inputs = Inputs(decoder.heads, self.device)
        return Graphs(idle, inputs, cache.capacity if cache else 0, self.buckets, self._capturing())


def _sample(logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
    return [Choice(1000 + int(1000 * draw.uniform)) for draw in draws]


def decoding(context: int) -> Engine:
    """Returns an engine whose replies have all had their prefill."""
    model = load_chat(open_source(ModelSettings.base), EngineSettings(), ChatSettings(cache_mb=4096), HostOnly())
    engine, random = Engine(model.engine.memory, lambda states: states, _sample, 2048), np.random.default_rng(0)
    prompts = [tuple(random.integers(1000, 9000, context).tolist()) for _ in range(REPLIES)]
    engine.generations += [model.generation(ChatRequest(prompt, 2 * STEPS)) for prompt in prompts]
    while not all(generation.replies[0].length for generation in engine.generations):
        engine.step()
    return engine


class Recorder(TorchDispatchMode):
    """Notes each operation that would reach a device, with the tensors that it takes."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple[str, list[Tensor]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__):
            self.operations.append((f"torch {func.__name__}", [x for x in args if isinstance(x, Tensor)]))
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Triton's launches are noted and not run."""

        def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
            return lambda *args, **_: self.operations.append((f"triton {kernel.fn.__name__}", []))

        with mock.patch.object(triton.runtime.KernelInterface, "__getitem__", launcher), self:
            yield


@torch.no_grad()
def one_step(family: str, layers: int = 36) -> tuple[list[str], int]:
    """Returns the operations of a decode step's graph, and the bytes of cache that torch's operations take.

    It runs on the meta device, where reading a value back is an error, as it is in a capture.
    """
    shape = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 64, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(family, **shape, num_attention_heads=4, num_key_value_heads=2)
    module = random_model(config, False, backend := InterpretedBackend()).get_decoder()
    place(module, backend, EngineSettings(), fuse=True)
    decoder = Decoder(module.to("meta"), torch.device("meta"))
    cache = PrefixCache(1009 * decoder.token_bytes, decoder.token_bytes)  # no other tensor has 1,009 rows
    cache.claim(pack([prompt := tuple(range(20))]))
    cursors = cache.follow(prompt, [()] * REPLIES)
    batch = Branches(cursors).grow(range(REPLIES), [cache.extend(cursor, i) for i, cursor in enumerate(cursors)])
    stack, loaded = Stack(decoder, cache), Inputs(decoder.heads, decoder.device).load(batch)
    for recorder in (Recorder(), Recorder()):  # the first pass allocates the cache
        with recorder.recording():
            stack.compute(loaded)
    of_cache = [x for _, tensors in recorder.operations for x in tensors if cache.capacity in x.shape]
    return [name for name, _ in recorder.operations], sum(x.nbytes for x in of_cache)


def main() -> None:
    torch.set_num_threads(1)
    operations, copied = one_step("qwen3")
    print(f"36 layers: {len(operations)} operations in a step's graph, and {copied} bytes of cache copied.")
    engines = [decoding(context) for context in CONTEXTS]
    short, long = zip(*([seconds(engine.step) for engine in engines] for _ in range(STEPS)), strict=True)
    assert all(len(engine.generations) == REPLIES for engine in engines), "a reply ended early"
    for name, average in (("mean", statistics.fmean), ("median", statistics.median)):
        first, second = 1000 * average(short), 1000 * average(long)
        print(
            f"{REPLIES} replies after {CONTEXTS} tokens, {name}: {first:.3f} and {second:.3f} ms, {second / first:.2f}x"
        )


if __name__ == "__main__":
    main()
