"""The fidelity gate: holds an FP4 model against its BF16 form, and finds the blocks that hurt it most."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from conf.body import Body
from conf.errors import InputError
from conf.schema import QuantSettings
from modeling.kinds.base import Fidelity, Kind, Model
from modeling.kinds.lookup import batches, outputs
from quant.layers import blocks

Vary = Callable[[Body, int], Body]  # makes a new request of a sample, as a stress check does

ROUNDS = 3  # each doubles the requests
CHANCE = 1.96  # standard errors: a figure that is nearer to its limit might as well be on the other side
RANKING_SAMPLES = 16


def measure(
    kind: Kind, dense: Model, fp4: Model, bodies: list[Body], vary: Vary | None, gate: QuantSettings
) -> Fidelity:
    """Returns the figures of all requests that were asked. More are asked while chance could decide the verdict."""
    requests, wanted = _requests(dense, bodies, vary), len(bodies[: kind.fidelity_samples])
    parts: list[Fidelity] = []
    for round in range(ROUNDS):
        for batch in batches(dense, itertools.islice(requests, wanted << max(0, round - 1))):
            pairs = zip(dense.outputs(batch), fp4.outputs(batch), strict=True)
            parts += [kind.fidelity.of([reference], [found]) for reference, found in pairs]
        if is_clear(kind.fidelity.margins(parts, gate)):
            break
    return kind.fidelity.pooled(parts)


def is_clear(margins: list[tuple[float, float]]) -> bool:
    """Returns whether one limit is clearly broken, or all clearly hold."""
    broken = any(margin < -CHANCE * error for margin, error in margins)
    return broken or all(margin >= CHANCE * error for margin, error in margins)


def _requests(model: Model, bodies: list[Body], vary: Vary | None) -> Iterator[Body]:
    """Yields the samples, and then varied copies of them."""
    yield from bodies
    for nonce, body in enumerate(bodies * 2**ROUNDS if vary else [], 1000):
        with contextlib.suppress(InputError):  # a sample at the limit of length has no room to vary
            assert vary
            model.encode(varied := vary(body, nonce))
            yield varied


def harm_by_block(kind: Kind, dense: Model, fp4: Model, bodies: list[Body]) -> dict[str, float]:
    """Returns the error that each block causes in FP4, in an otherwise dense model. The worst comes first."""
    bodies, harm = bodies[:RANKING_SAMPLES], {}
    reference = outputs(dense, bodies)
    for name, block in blocks(dense.hf_model).items():
        dense.hf_model.set_submodule(name, fp4.hf_model.get_submodule(name))
        harm[name] = kind.fidelity.of(reference, outputs(dense, bodies)).error
        dense.hf_model.set_submodule(name, block)
    return dict(sorted(harm.items(), key=lambda item: -item[1]))


def worst_within(harm: dict[str, float], sizes: dict[str, int], share: float) -> list[str]:
    """Returns the worst blocks that together hold at most `share` of the weights. `sizes` counts each block's."""
    room, chosen = share * sum(sizes.values()), []
    for name in harm:
        if 0 < sizes[name] <= room:
            chosen.append(name)
            room -= sizes[name]
    return chosen
