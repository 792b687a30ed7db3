"""What plain transformers and PEFT make of a few inputs. None of Seatrial's shortcuts has a part in it."""

import contextlib
import statistics
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import peft
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from conf.errors import InputError, shortage
from modeling.backends import machine
from modeling.backends.shortcuts import typical_error
from modeling.families.encoders import is_encoder
from modeling.folder.source import Source
from modeling.network import adapter, experts, vocabulary
from modeling.network.backbone import Backbone
from modeling.network.loading import auto_class, empty_model, load_config, load_tokenizer, load_weights
from modeling.tree.packing import Path
from quant import checkpoint
from quant.layers import blocks, decoder_of

TEXT = "The ferry left at nine, but the harbour office only answered my 2 letters a week later. Why was that?"
TOKENS, SHARED, SPECIAL = 24, 4, 8  # of the first path; those that the second shares with it; an adapter's own in it
MORE_PATHS = 5  # for a mixture of experts
MOST_ROUNDING = 0.2


@dataclass(frozen=True)
class Reference:
    paths: list[Path]
    states: list[Tensor]  # of each path: [tokens, hidden]
    logits: list[Tensor]  # [tokens, vocabulary], or a classifier's [labels]; a decision model has none
    rounding: float  # the error that matmuls in BF16 cause in transformers itself
    looks_ahead: bool  # a token's state depends on later tokens
    routes: bool  # it is a mixture of experts

    def states_of(self, backbone: Backbone) -> list[Tensor]:
        with torch.no_grad(), backbone.uncounted():
            hidden = backbone(self.paths)
        return [hidden.states[row] for row in hidden.rows]

    def error(self, found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
        """Returns the paths' relative error beyond what rounding explains. Some models are far more sensitive to it."""
        return max(0.0, _overall(found, expected, self.routes) - self.rounding)


def _overall(found: Iterable[Tensor], expected: Iterable[Tensor], routes: bool) -> float:
    """Returns the worst path's error. Where rounding may send a whole path through other experts, the median's."""
    errors = [typical_error(*pair) for pair in zip(found, expected, strict=True)]
    return statistics.median(errors) if routes else max(errors)


@torch.no_grad()
def reference_of(source: Source, classifier: bool = False) -> Reference:
    """Loads the model, asks it and frees it again."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            return _ask(_load(source, classifier), source)
    except Exception as error:  # a model's own code may raise anything
        if isinstance(error, InputError) or shortage(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{source.folder} fails in plain transformers, with {type(error).__name__}: {cause}") from None
    finally:
        machine.release_freed_memory()


def _load(source: Source, classifier: bool) -> PreTrainedModel:
    model = None
    if checkpoint.is_fp4(source.weights) and not classifier and _library_expands(source):
        expanding = transformers.CompressedTensorsConfig(dequantize=True)
        config = load_config(source)
        options = {"config": config, "quantization_config": expanding, "trust_remote_code": False}
        with contextlib.suppress(RuntimeError, ValueError):  # it cannot expand the families whose tensors it also joins
            model = auto_class(config).from_pretrained(source.weights, **options).eval()
    model = model or load_weights(source, classifier, expand=True)
    if source.adapter:
        tuned = adapter.read_config(source.adapter)
        tuned.task_type = None if classifier and tuned.task_type != "SEQ_CLS" else tuned.task_type
        vocabulary.fit(model, source.adapter)
        try:
            peft.PeftModel.from_pretrained(model, source.adapter, config=tuned, torch_device="cpu")
        except (KeyError, TypeError, ValueError, RuntimeError):
            del model
            adapter.attach(load_weights(source, classifier, expand=True), source.adapter)  # it names the cause
            raise
    return model


def _library_expands(source: Source) -> bool:
    """transformers reads only compressed-tensors' format, and only linear layers: it drops an expert's global scale."""
    config = load_config(source)
    if getattr(config, "quantization_config", {}).get("format") != checkpoint.FORMAT or config.model_type == "jev":
        return False
    empty = empty_model(config)
    return not experts.mixtures(empty) and not any(isinstance(part, Conv1D) for part in empty.modules())


def _ask(model: PreTrainedModel, source: Source) -> Reference:
    decoder, paths, states, logits = decoder_of(model), _paths(source, model), list[Tensor](), list[Tensor]()
    if routes := any("expert" in name for name, _ in model.named_parameters()):
        paths += [paths[0][start : start + 2 * SHARED + 2] for start in range(1, MORE_PATHS + 1)]

    def run(path: Path) -> Tensor:
        if model.config.model_type == "jev" or (decoder is model and is_encoder(model.config)):
            decoder(input_ids=torch.tensor([path]))
        else:
            logits.append(model(input_ids=torch.tensor([path])).logits[0].float())
        return states.pop()

    with _in_fp32(model), decoder.register_forward_hook(lambda _module, _inputs, out: states.append(out[0][0])):
        exact, rounding = list(map(run, paths)), 0.0
        looks_ahead = typical_error(run(paths[0][:SHARED]), exact[0][:SHARED]) > 1e-3
        with contextlib.suppress(RuntimeError), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            rounding = _overall(map(run, paths), exact, routes)
    return Reference(paths, exact, logits[: len(paths)], min(rounding, MOST_ROUNDING), looks_ahead, routes)


def _paths(source: Source, model: PreTrainedModel) -> list[Path]:
    """Returns a text, and a branch of it with the tokens that an adapter has added or trained."""
    tokenizer, size = load_tokenizer(source), model.config.get_text_config().vocab_size
    text = tuple(tokenizer.encode(TEXT, add_special_tokens=False)[:TOKENS])
    if len(text) < 3 * SHARED or max(text) >= size:
        raise InputError(f"The tokenizer of {source.folder} does not fit its model, which has {size:,} tokens.")
    own: list[int] = []
    if source.adapter:
        added = range(load_config(source, classifier=hasattr(model, "score")).get_text_config().vocab_size, size)
        own = [*vocabulary.trained_tokens(source.adapter)[-SPECIAL // 2 :], *added[: SPECIAL // 2]]
    return [text, (*text[:SHARED], *(own * SPECIAL)[:SPECIAL], *text[-SHARED - 2 :])]


@contextlib.contextmanager
def _in_fp32(model: PreTrainedModel) -> Iterator[None]:
    """Makes the model compute in FP32. A block is only that wide while it runs, so no second copy is held."""
    narrow: dict[Tensor, Tensor] = {}

    def widen(block: nn.Module, *_: object) -> None:
        for parameter in block.parameters():
            if parameter.is_floating_point():
                narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(*_: object) -> None:
        for parameter, data in narrow.items():
            parameter.data = data
        narrow.clear()

    stack = list(dict.fromkeys(blocks(model).values()))
    inside = {parameter for block in stack for parameter in block.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in inside:
            tensor.data = tensor.data.float()
    with contextlib.ExitStack() as hooks:
        for block in stack:
            hooks.enter_context(block.register_forward_pre_hook(widen))
            hooks.enter_context(block.register_forward_hook(restore))
        yield
