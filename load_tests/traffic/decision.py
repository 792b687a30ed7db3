"""Traffic for decision models."""

import json
import math
from collections.abc import Callable
from typing import Any

from conf.body import Body
from load_tests.traffic.base import Traffic


def _new_state(body: Any, nonce: int) -> Body:
    state = body["state"]
    varied = f"{nonce} {state}" if isinstance(state, str) else [nonce, state]
    return {"state": varied} | {field: body[field] for field in ("questions", "assets") if field in body}


def _with_text(body: Any, resize: Callable[[str], str]) -> Body:
    state = body["state"]
    return body | {"state": resize(state if isinstance(state, str) else json.dumps(state, ensure_ascii=False))}


def _decision_fault(body: Any, reply: Any) -> str | None:
    try:
        if (questions := body.get("questions")) is None:  # the model's own, which only its answers show
            questions = {
                name: {"type": a["type"], "criteria": a.get("probabilities")} for name, a in reply["answers"].items()
            }
        if not questions or reply["answers"].keys() != questions.keys():
            return "the answers are not those of the questions"
        for name, question in questions.items():
            answer, kind = reply["answers"][name], question["type"]
            if answer["type"] != kind:
                return "an answer has the wrong type"
            if kind == "noul":
                probabilities = [answer["noul"], 1 - answer["noul"]]
            else:
                options = question["criteria"] if kind == "choice" else map(str, range(len(question["criteria"])))
                probabilities = [answer["probabilities"][option] for option in options]
            if not (min(probabilities) >= 0 and math.isclose(sum(probabilities), 1, abs_tol=1e-3)):
                return "an answer is not a distribution"
            if kind == "choice" and answer["probabilities"][answer["choice"]] < max(probabilities):
                return "a choice is not the likeliest option"
    except (KeyError, TypeError, AttributeError) as error:
        return f"the reply is malformed ({error!r})"
    return None


TRAFFIC = Traffic("/v1/systemone", _new_state, _decision_fault, with_text=_with_text)
