"""What every part needs: the backend, the sizes, and timing."""

import contextlib
import functools
import gc
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.timing import seconds
from modeling.backends.cuda.backend import CudaBackend
from modeling.backends.cuda.interpreted import InterpretedBackend
from modeling.backends.shortcuts import ON
from modeling.bench.subjects import REFERENCE_LENGTHS, draw, random_model
from modeling.tree.packing import Path as TokenPath

TINY_SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}
TINY_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


@dataclass
class Rig:
    backend: CudaBackend
    tiny: bool
    failures: list[str] = field(default_factory=list)

    @classmethod
    def on_gpu(cls) -> Self:
        if not torch.cuda.is_available():
            sys.exit("Torch sees no GPU. `--tiny` runs the same code in Triton's interpreter.")
        return cls(CudaBackend(), tiny=False)

    @classmethod
    def interpreted(cls) -> Self:
        return cls(InterpretedBackend(), tiny=True)

    @property
    def dtype(self) -> torch.dtype:
        return self.backend.narrow

    def config(self, name: str, memory_share: float = 0.7) -> PreTrainedConfig:
        """Returns the shape of this name, with fewer layers if their BF16 weights exceed that share of free memory."""
        if self.tiny:
            return transformers.AutoConfig.for_model("qwen3", **TINY_SHAPE)
        config = transformers.AutoConfig.from_pretrained(Path(__file__).parents[1] / f"{name}.json")
        layer_bytes = 2 * sum(outputs * inputs for outputs, inputs in matrices(config))
        if (fitting := max(1, int(memory_share * self.backend.free_bytes() / layer_bytes))) < config.num_hidden_layers:
            print(f"Only {fitting} of the {config.num_hidden_layers} layers fit this GPU's free memory.")
            config.num_hidden_layers, config.layer_types = fitting, config.layer_types[:fitting]
        return config

    def model(self, config: PreTrainedConfig, fp4: bool) -> PreTrainedModel:
        """Returns a language model of random weights. Drop the last one first."""
        gc.collect()
        self.backend.reset_peak_memory()
        draw(model := random_model(config, fp4, self.backend, self.dtype), self.backend, self.dtype)
        return model.to(self.backend.device)

    def paths(self, config: PreTrainedConfig, lengths: tuple[int, ...] = ()) -> list[TokenPath]:
        """Returns random tokens, by default at the reference's sixteen lengths."""
        random = np.random.default_rng(0)
        lengths = lengths or ((5, 9) if self.tiny else REFERENCE_LENGTHS)
        return [tuple(random.integers(config.vocab_size, size=length).tolist()) for length in lengths]

    def median(self, work: Callable[[], object], rounds: int) -> float:
        """Returns seconds on the clock, launches included, after a round to warm up."""

        def finished() -> None:
            work()
            self.backend.synchronize()

        finished()
        return statistics.median(seconds(finished) for _ in range(1 if self.tiny else rounds))

    @functools.cached_property
    def bandwidth(self) -> float:
        """Returns the bytes that the device moves in a second, as measured by a large copy."""
        source = torch.zeros(1 << (10 if self.tiny else 29), dtype=torch.uint8, device=self.backend.device)
        return 2 * source.nbytes / self.backend.time(functools.partial(torch.empty_like(source).copy_, source))

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Reports an error inside it, and goes on."""
        try:
            yield
        except Exception:
            print(f"FAILED: {name}\n{traceback.format_exc(limit=-3)}", flush=True)
            self.failures.append(name)

    def finish(self) -> None:
        """A figure that was measured with a shortcut off is no figure of that shortcut."""
        off = [f"{name} ({state})" for name, state in self.backend.shortcuts.report.items() if state != ON]
        if self.failures or off:
            sys.exit(f"Failed: {', '.join([*self.failures, *off])}.")


def matrices(config: PreTrainedConfig) -> list[tuple[int, int]]:
    """Returns the outputs and inputs of a layer's four joined matmuls."""
    hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = dim * config.num_attention_heads, dim * config.num_key_value_heads
    return [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]
