"""A 27B shape at the reference's sixteen lengths: FP4 against BF16, and both against plain transformers."""

from collections.abc import Callable

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from benchmarks.gpu.rig import Rig
from conf.schema import EngineSettings
from modeling.network.loading import prepare
from modeling.tree.packing import Path

BATCH_SIZES = 1, 8
VARIANTS = {"BF16": (False, "bf16"), "FP4": (True, "bf16"), "FP4 with FP8": (True, "fp8")}


def passes(rig: Rig, config: PreTrainedConfig, forward: Callable[[list[Path]], object]) -> list[float]:
    """Returns the seconds for all sixteen inputs, at each batch size."""
    paths = rig.paths(config)

    def one_pass(size: int) -> None:
        for start in range(0, len(paths), size):
            forward(paths[start : start + size])
            rig.backend.synchronize()  # a server answers one batch before it takes the next

    return [rig.median(lambda size=size: one_pass(size), 3) for size in BATCH_SIZES]  # type: ignore[misc]


def plain(rig: Rig, config: PreTrainedConfig) -> list[float]:
    decoder = rig.model(config, fp4=False).get_decoder()

    def forward(paths: list[Path]) -> object:  # padding follows the tokens, so it needs no mask
        tokens = pad_sequence([torch.tensor(path) for path in paths], batch_first=True)
        return decoder(tokens.to(rig.backend.device), use_cache=False)

    return passes(rig, config, forward)


def ours(rig: Rig, config: PreTrainedConfig, fp4: bool, activations: str) -> list[float]:
    engine = EngineSettings(activations, prefix_cache_mb=0)  # the inputs repeat, and a cache would answer them
    return passes(rig, config, prepare(rig.model(config, fp4), None, rig.backend, engine).backbone)


@torch.no_grad()
def run(rig: Rig) -> None:
    config, found = rig.config("27b"), {}
    print("Targets against BF16, at batch 1 and 8: FP4 0.85x and 0.95x; with FP8, 1.0x and 1.3x.")
    for name in ("transformers", *VARIANTS):
        with rig.step(name):
            found[name] = ours(rig, config, *VARIANTS[name]) if name in VARIANTS else plain(rig, config)
            for index, size in enumerate(BATCH_SIZES):
                time, variants = found[name][index], [n for n in ("transformers", "BF16") if n in found and n != name]
                ratios = (f"{found[pair][index] / time:.2f}x as fast as {pair}" for pair in variants)
                print(f"{name}, batch {size}: {', '.join([f'{1000 * time:.0f} ms for all', *ratios])}", flush=True)
