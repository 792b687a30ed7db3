"""An `sft` step of a 4B shape with LoRA, beside plain transformers and PEFT. Half of each row is the reply."""

import pathlib
from collections.abc import Callable

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.gpu.rig import Rig
from conf.schema import EngineSettings, ModelSettings
from modeling.folder.source import Source
from modeling.kinds.chat.model import reply_states, reply_tokens
from modeling.kinds.chat.output import OutputLayer
from modeling.kinds.chat.render import Turn
from modeling.network import adapter
from modeling.network.backbone import Backbone
from modeling.network.loading import place

IGNORED = -100
PIECES = 16, 8, 4  # rows in a pass of the plain loop, sorted by length: fewer have less padding

Backward = Callable[[list[Turn]], None]


def measure(rig: Rig, model: PreTrainedModel, backward: Backward, turns: list[Turn]) -> tuple[float, int]:
    """Returns a step's seconds and its peak bytes."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        backward(turns)
        optimizer.step()

    rig.backend.reset_peak_memory()
    return rig.median(step, 3), next(iter(rig.backend.peak_memory().values()))


def plain(rig: Rig, config: PreTrainedConfig, turns: list[Turn], piece: int) -> tuple[float, int]:
    settings = ModelSettings()
    lora = peft.LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
    model = peft.get_peft_model(rig.model(config, fp4=False), lora)

    def backward(turns: list[Turn]) -> None:
        ordered = sorted(turns, key=lambda turn: len(turn.path))
        for some in (ordered[start : start + piece] for start in range(0, len(ordered), piece)):
            tokens = pad_sequence([torch.tensor(turn.path) for turn in some], True)
            labels = pad_sequence([torch.tensor((IGNORED,) * turn.start + turn.reply) for turn in some], True, IGNORED)
            with torch.autocast(rig.backend.device.type, rig.dtype):
                loss = model(tokens.to(model.device), labels=labels.to(model.device), use_cache=False).loss
            loss.backward()

    return measure(rig, model, backward, turns)


def ours(rig: Rig, config: PreTrainedConfig, turns: list[Turn], piece: int) -> tuple[float, int]:
    """As `train.recipes.tuning.TrainableModel` builds it, and as the recipe computes its loss."""
    model, backend, engine = rig.model(config, fp4=False), rig.backend, EngineSettings()
    place(decoder := model.get_decoder(), backend, engine, fuse=False)
    adapter.Trainable(model, ModelSettings(), Source(nowhere := pathlib.Path(__file__), nowhere, "random", "", None))
    (backbone := Backbone(decoder, backend)).accelerate_training(engine)
    head = OutputLayer(model, backend, engine)

    def backward(turns: list[Turn]) -> None:
        for some in (turns[start : start + piece] for start in range(0, len(turns), piece)):
            with torch.autocast(backend.device.type, rig.dtype):
                found, _ = head.log_probabilities(reply_states(backbone, some), reply_tokens(some, backend.device))
            (-found.mean()).backward()

    return measure(rig, model, backward, turns)


def run(rig: Rig) -> None:
    config = rig.config("4b", memory_share=0.12)
    turns = [Turn(path, len(path) // 2) for path in rig.paths(config)]
    print("Target: 1.2x as fast as the plain loop at its fastest, in no more memory.")
    found: dict[str, list[tuple[float, int]]] = {"transformers and PEFT": [], "Seatrial": []}
    for piece in PIECES[:1] if rig.tiny else PIECES:
        for (name, results), side in zip(found.items(), (plain, ours), strict=True):
            with rig.step(name):
                try:
                    time, peak = side(rig, config, turns, piece)
                except torch.OutOfMemoryError:
                    print(f"{name}, {piece} rows in a pass: out of memory")
                    continue
                results.append((time, peak))
                print(f"{name}, {piece} rows in a pass: {1000 * time:.0f} ms, {peak / 2**30:.1f} GiB", flush=True)
    (their_time, their_peak), ours_found = min(found["transformers and PEFT"]), found["Seatrial"]
    time, peak = min([result for result in ours_found if result[1] <= their_peak] or ours_found)
    print(f"Seatrial is {their_time / time:.2f}x as fast, in {peak / their_peak:.2f}x the memory.")
