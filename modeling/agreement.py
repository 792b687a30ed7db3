"""The fidelity of a model whose outputs are probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conf.schema import QuantSettings
from modeling.kind import Fidelity


@dataclass(frozen=True)
class Agreement(Fidelity):
    agreement: float  # the share of answers with the same likeliest option
    kl: float  # mean KL(BF16 || FP4), in nats
    answers: int

    @classmethod
    def of(cls, reference: Sequence[Tensor], other: Sequence[Tensor]) -> "Agreement":
        pairs = list(zip(reference, other, strict=True))
        same = sum(bool(p.argmax() == q.argmax()) for p, q in pairs)
        kl = sum((torch.xlogy(p, p) - torch.xlogy(p, q.clamp(min=1e-30))).sum().item() for p, q in pairs)
        return cls(same / len(pairs), kl / len(pairs), len(pairs))

    @property
    def error(self) -> float:
        return self.kl

    def breaches(self, gate: QuantSettings) -> list[str]:
        checks = {
            f"agreement < quant.min_agreement={gate.min_agreement:g}": self.agreement >= gate.min_agreement,
            f"KL > quant.max_kl={gate.max_kl:g}": self.kl <= gate.max_kl,
        }
        return [breach for breach, holds in checks.items() if not holds]

    def __str__(self) -> str:
        return f"agreement {self.agreement:.3f} and KL {self.kl:.4f} on {self.answers} answers"
