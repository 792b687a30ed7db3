"""The head of Cloudflare's Clef models. Options gather evidence from the prompt, and questions attend to each other.

The modules bear the names that the published checkpoints give their tensors.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from conf.errors import InputError
from modeling.kinds.decision.clef_prompt import ClefPrompt
from modeling.kinds.decision.spans import means
from modeling.network.backbone import Backbone, Hidden

CONFIG, FILE = "joint_head_config.json", "joint_head.safetensors"
SIZES = "hidden_size", "width", "routing_layers", "layers", "heads", "feedforward"
TYPES = "noul", "choice", "score"
SCALES = "prior_logit_scale", "joint_logit_scale"  # logarithms
SCALARS = *SCALES, "residual_gate"  # held with one dimension, since FSDP shards no scalar
MOST_LOG_SCALE = math.log(100)


def _mlp(inputs: int, inner: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, inner), nn.GELU(), nn.Identity(), nn.Linear(inner, outputs))


class EvidenceLayer(nn.Module):
    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention, self.feedforward = nn.MultiheadAttention(width, heads), _mlp(width, feedforward, width)

    def forward(self, options: Tensor, memory: Tensor) -> Tensor:
        memory = self.memory_norm(memory)
        options = options + self.attention(self.query_norm(options), memory, memory, need_weights=False)[0]
        return options + self.feedforward(self.feedforward_norm(options))


class ClefHead(nn.Module):
    """Always FP32."""

    def __init__(self, sizes: dict[str, int], output_rows: Tensor) -> None:
        """`output_rows` is the frozen output layer, whose rows give an option's words a meaning of their own."""
        super().__init__()
        self._sizes, self._output_rows, self._temperature = sizes, output_rows.detach(), 1.0
        hidden, width, routing_layers, layers, heads, feedforward = (sizes[key] for key in SIZES)
        self.hidden_norm = nn.LayerNorm(hidden)
        self.memory_projection, self.question_projection, self.global_projection = (
            nn.Linear(hidden, width, bias=False) for _ in range(3)
        )
        self.option_question_projection, self.option_context_projection, self.option_lexical_projection = (
            nn.Linear(hidden, width, bias=False) for _ in range(3)
        )
        self.type_embedding = nn.Embedding(len(TYPES), width)
        self.evidence_layers = nn.ModuleList(EvidenceLayer(width, heads, feedforward) for _ in range(routing_layers))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, feedforward, dropout=0, activation="gelu", norm_first=True)
            for _ in range(layers)
        )
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        self.residual_scorer = _mlp(4 * width, width, 1)
        self.prior_logit_scale, self.joint_logit_scale, self.residual_gate = (
            nn.Parameter(torch.zeros(1)) for _ in SCALARS
        )

    def forward(self, backbone: Backbone, prompts: Sequence[ClefPrompt]) -> tuple[Tensor, Hidden]:
        """Returns the logits [questions, most options], padded with -inf, and the states of the prompts' paths."""
        hidden = backbone([prompt.path for prompt in prompts])
        with backbone.backend.autocast(False):
            states = self.hidden_norm(hidden.states.to(self.hidden_norm.weight.dtype))
            own = states[np.concatenate(hidden.rows)].split([len(row) for row in hidden.rows])
            logits = [row for pair in zip(prompts, own, strict=True) for row in self._logits(*pair)]
        return nn.utils.rnn.pad_sequence(logits, batch_first=True, padding_value=-torch.inf), hidden

    def _logits(self, prompt: ClefPrompt, states: Tensor) -> Sequence[Tensor]:
        counts = [len(field.options) for field in prompt.fields]
        owners = np.repeat(np.arange(len(counts)), counts)  # the question of each option
        spans = [np.array(span) for field in prompt.fields for span in field.options]
        asked = means(states, [np.array(field.instructions or [len(states) - 1]) for field in prompt.fields])
        words = torch.stack([self._output_rows[[prompt.path[i] for i in span]].to(states).mean(0) for span in spans])
        memory = self.memory_projection(states)

        options = self.option_context_projection(means(states, spans)) + self.option_lexical_projection(words)
        options = options + self.option_question_projection(asked)[owners]
        for layer in self.evidence_layers:
            options = layer(options, memory)

        questions = self.question_projection(asked)
        pairs = zip(options.split(counts), questions, strict=True)
        summaries = torch.stack([(own @ question / len(question) ** 0.5).softmax(0) @ own for own, question in pairs])
        types = torch.tensor([TYPES.index(field.type) for field in prompt.fields], device=states.device)
        questions = questions + self.option_summary_norm(summaries)
        questions = questions + self.global_projection(states[-1]) + self.type_embedding(types)
        for layer in self.layers:
            questions = layer(questions, memory)

        questions, options = self.field_norm(questions)[owners], self.option_norm(options)
        prior_scale, joint_scale = (getattr(self, name).clamp(max=MOST_LOG_SCALE).exp() for name in SCALES)
        prior = (functional.normalize(words) * functional.normalize(asked + states[-1])[owners]).sum(-1)
        features = torch.cat([questions, options, questions * options, (questions - options).abs()], -1)
        joint = joint_scale * functional.cosine_similarity(questions, options) + self.residual_scorer(features)[:, 0]
        return ((prior_scale * prior + self.residual_gate.sigmoid() * joint) / self._temperature).split(counts)

    def rescale(self, temperature: float) -> float:
        """Divides the logits from now on, and returns by what. The format has no room for a scale above 100."""
        scales = [getattr(self, name).detach() for name in SCALES]
        largest = max(float(x.full_tensor() if hasattr(x, "full_tensor") else x) for x in scales)  # FSDP shards them
        self._temperature = max(temperature, math.exp(min(0, largest - MOST_LOG_SCALE)))
        return self._temperature

    @classmethod
    def load(cls, folder: Path, hf_model: PreTrainedModel) -> "ClefHead":
        if not isinstance(layer := hf_model.get_output_embeddings(), nn.Linear):
            raise InputError("A Clef head needs a dense output layer: merge any adapter on it first.")
        try:
            stored, tensors = json.loads((folder / CONFIG).read_bytes()), load_file(folder / FILE)
            sizes = {key: stored[key] for key in SIZES}
            if sizes["hidden_size"] != layer.in_features or sizes["layers"] + sizes["routing_layers"] > len(tensors):
                raise ValueError("its sizes are not those of the weights")
            with torch.device("meta"):
                head = cls(sizes, layer.weight)
            tensors |= {name: tensors[name].reshape(1) for name in SCALARS}
            head.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
        except (AssertionError, KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise InputError(f"{folder / CONFIG} and {FILE} do not make a Clef head ({cause}).") from None
        return head

    def save(self, folder: Path) -> None:
        """Writes the published format, with the temperature folded into the weights."""
        tensors = self.state_dict()
        tensors |= {name: tensors[name].reshape(()) for name in SCALARS}
        tensors |= {name: tensors[name].clamp(max=MOST_LOG_SCALE) - math.log(self._temperature) for name in SCALES}
        tensors |= {name: x / self._temperature for name, x in tensors.items() if name.startswith("residual_scorer.3.")}
        save_file(tensors, folder / FILE)
        (folder / CONFIG).write_text(json.dumps(self._sizes, indent=1))
