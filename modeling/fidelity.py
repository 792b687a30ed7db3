"""Is the FP4 model still the BF16 model?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conf.schema import QuantSettings
from modeling.kinds import Model, distributions
from quant.layers import blocks


@dataclass(frozen=True)
class Fidelity:
    agreement: float  # the share of answers with the same likeliest option
    kl: float  # mean KL(BF16 || FP4), in nats
    answers: int

    def breaches(self, gate: QuantSettings) -> list[str]:
        checks = [
            (
                self.agreement >= gate.min_agreement,
                f"agreement {self.agreement:.3f} < {gate.min_agreement:g}",
            ),
            (self.kl <= gate.max_kl, f"KL {self.kl:.4f} > {gate.max_kl:g}"),
        ]
        return [breach for holds, breach in checks if not holds]


def compare(reference: Sequence[Tensor], other: Sequence[Tensor]) -> Fidelity:
    pairs = list(zip(reference, other, strict=True))
    same = sum(bool(p.argmax() == q.argmax()) for p, q in pairs)
    kl = sum((torch.xlogy(p, p) - torch.xlogy(p, q.clamp(min=1e-30))).sum().item() for p, q in pairs)
    return Fidelity(same / len(pairs), kl / len(pairs), len(pairs))


def harm_by_block(dense: Model, fp4: Model, bodies: Sequence[dict[str, Any]]) -> list[tuple[str, float]]:
    """The KL that each FP4 block causes in an otherwise dense model, worst first."""
    reference = distributions(dense, bodies)
    harm = {}
    for name, block in blocks(dense.network.stock).items():
        dense.network.stock.set_submodule(name, fp4.network.stock.get_submodule(name))
        harm[name] = compare(reference, distributions(dense, bodies)).kl
        dense.network.stock.set_submodule(name, block)
    return sorted(harm.items(), key=lambda item: -item[1])
