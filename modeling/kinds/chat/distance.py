"""Holds a chat model's logits, rendered tokens and end tokens against those of plain transformers."""

import contextlib

import jinja2
import torch
import transformers
from torch import Tensor

from conf.errors import CheckError, InputError
from modeling.folder.source import GENERATION_CONFIG, Source
from modeling.kinds.chat.model import ChatModel
from modeling.kinds.chat.request import Messages
from modeling.network.loading import load_tokenizer
from modeling.network.reference import reference_of
from modeling.tree.packing import Path

CONVERSATION: Messages = [
    {"role": "user", "content": "When does the café open?"},
    {"role": "assistant", "content": "At 9."},
    {"role": "user", "content": " And on Sundays?\n"},
]
DECODED = 6  # last tokens of each path, which are also fed one at a time


class ChatDistance:
    def __init__(self, source: Source, template: str | None) -> None:
        self._reference = reference_of(source)
        if self._reference.looks_ahead:
            raise InputError(f"{source.base} reads later tokens too, so it cannot write a reply: name a causal model.")
        self._tokenizer, self._template = load_tokenizer(source), template
        self._ends = set[int]()
        if ((folder := source.folder_with(GENERATION_CONFIG)) / GENERATION_CONFIG).exists():
            with contextlib.suppress(OSError, TypeError, ValueError):  # it refuses more files than we do
                named = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
                self._ends = set(named if isinstance(named, list) else [named]) - {None}

    @torch.no_grad()
    def __call__(self, model: ChatModel, served: bool) -> float:
        self._check_tokens(model)
        reference = self._reference
        errors = [reference.error(map(model.head, reference.states_of(model.backbone)), reference.logits)]
        if served:
            endings = [logits[-DECODED - 1 :] for logits in reference.logits]
            errors.append(reference.error(map(model.head, _decoded(model, reference.paths)), endings))
        return max(errors)

    def _check_tokens(self, model: ChatModel) -> None:
        if lost := self._ends - model.ends:
            raise CheckError(f"The model is refused: its replies would not end at token {min(lost)}, as its own do.")
        if not (self._template or self._tokenizer.chat_template):
            return
        options = {"chat_template": self._template, "add_generation_prompt": True, "return_dict": False}
        try:
            expected = tuple(self._tokenizer.apply_chat_template(CONVERSATION, **options))
        except (jinja2.TemplateError, TypeError, ValueError):  # its template needs another kind of conversation
            return
        if model.renderer.tokens(model.renderer.text(CONVERSATION, open_reply=True)) != expected:
            raise CheckError("The model is refused: Seatrial renders a conversation to other tokens than transformers.")
        if max(expected, default=0) >= (size := model.renderer.vocabulary):
            raise InputError(f"The chat template uses token {max(expected):,}, and the model has only {size:,}.")


@torch.inference_mode()
def _decoded(model: ChatModel, paths: list[Path]) -> list[Tensor]:
    """Returns each path's last states, as the engine computes them in a batch of replies."""
    memory, prompts = model.engine.memory, [path[:-DECODED] for path in paths]
    states = [memory.prefill(prompts)]
    places = [place for prompt in prompts for place in memory.follow(prompt, [()])]
    states += [memory.decode(places, [path[step] for path in paths]).clone() for step in range(-DECODED, 0)]
    memory.clear()
    return list(torch.stack(states, 1))
