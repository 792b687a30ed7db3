"""The one table of kinds. Every layer finds its part of a kind here, and none branches on a kind's name.

The parts are named as "module:attribute", and each is imported only by the layer that uses it. So the gateway
imports no torch, and training imports no Locust.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

DEFAULT_KIND = "decision"  # of a model whose folder does not say, in the commands that do not insist on `kind`
FORMS = Path(__file__).parent.parent / "serve" / "page" / "forms"


@dataclass(frozen=True)
class KindEntry:
    """Names the parts of one kind. A kind that is only served beside another has no traffic, requests or form."""

    model: str  # a subclass of `modeling.kinds.base.Kind`
    evaluator: str  # a subclass of `train.evaluation.base.Evaluator`
    traffic: str | None = None  # a `load_tests.traffic.base.Traffic`
    requests: tuple[str, ...] = ()  # subclasses of `serve.gateway.kinds.base.InferenceRequest`, one for each route
    form: Path | None = None  # the JavaScript module with which the page asks it
    gate_reader: str | None = None  # a function from a `Source` and `Settings` to the gate rows of `quality.data`
    distiller: str | None = None  # the recipe of `quant.method=distil`


_BUILT_IN = {
    "decision": KindEntry(
        "modeling.kinds.decision.kind:DecisionKind",
        "train.evaluation.decision:DecisionEvaluator",
        "load_tests.traffic.decision:TRAFFIC",
        ("serve.gateway.kinds.decision:SystemOneRequest", "serve.gateway.kinds.openai_decision:OpenAiDecisionRequest"),
        FORMS / "decision.js",
        "train.evaluation.decision:read_gate_rows",
        "distil-decision",
    ),
    "chat": KindEntry(
        "modeling.kinds.chat.kind:ChatKind",
        "train.evaluation.chat:ChatEvaluator",
        "load_tests.traffic.chat:TRAFFIC",
        ("serve.gateway.kinds.chat:ChatRequest", "serve.gateway.kinds.chat:CompletionRequest"),
        FORMS / "chat.js",
        "train.evaluation.chat:read_gate_rows",
        "distil",
    ),
    "image": KindEntry(
        "modeling.kinds.image.kind:ImageKind",
        "train.evaluation.image:ImageEvaluator",
        "load_tests.traffic.image:TRAFFIC",
        ("serve.gateway.kinds.image:ImagesRequest",),
        FORMS / "image.js",
    ),
    "reward": KindEntry("modeling.kinds.chat.reward:RewardKind", "train.evaluation.chat:RewardEvaluator"),
}


@functools.cache
def kinds() -> Mapping[str, KindEntry]:
    """Returns Seatrial's own kinds, and those that installed packages add as `seatrial.kinds` entry points."""
    added = (point for point in entry_points(group="seatrial.kinds") if point.name not in _BUILT_IN)
    return _BUILT_IN | {point.name: point.load() for point in added}


def served_kinds() -> list[str]:
    return [name for name, entry in kinds().items() if entry.traffic]
