"""The fidelity of a model whose outputs are probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from conf.schema import QuantSettings
from modeling.kinds.base import Fidelity, standard_error


@dataclass(frozen=True)
class Agreement(Fidelity):
    agreement: float  # the share of answers with the same likeliest option
    kl: float  # mean KL(BF16 || FP4), in nats
    answers: int

    default_gate: ClassVar = 0.9, 0.1

    @classmethod
    def of(cls, reference: Sequence[Tensor], other: Sequence[Tensor]) -> Self:
        """Compares two models' outputs.

        Each tensor is one answer's probabilities, or a row of them for each of several.
        """
        pairs = list(zip(reference, other, strict=True))
        same = torch.cat([(p.argmax(-1) == q.argmax(-1)).flatten() for p, q in pairs])
        kl = sum((torch.xlogy(p, p) - torch.xlogy(p, q.clamp(min=1e-30))).sum().item() for p, q in pairs)
        return cls(same.double().mean().item(), kl / len(same), len(same))

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        answers = sum(part.answers for part in parts)
        same = round(sum(part.agreement * part.answers for part in parts))
        return cls(same / answers, sum(part.kl * part.answers for part in parts) / answers, answers)

    @classmethod
    def margins(cls, parts: Sequence[Self], gate: QuantSettings) -> list[tuple[float, float]]:
        whole, (least, most) = cls.pooled(parts), cls._limits(gate)
        return [
            (whole.agreement - least, math.sqrt(least * (1 - least) / whole.answers)),
            (most - whole.kl, standard_error([part.kl for part in parts])),
        ]

    @classmethod
    def _limits(cls, gate: QuantSettings) -> tuple[float, float]:
        least = cls.default_gate[0] if gate.min_agreement is None else gate.min_agreement
        return least, cls.default_gate[1] if gate.max_kl is None else gate.max_kl

    @property
    def error(self) -> float:
        return self.kl

    def breaches(self, gate: QuantSettings) -> list[str]:
        least, most = self._limits(gate)
        checks = {
            f"agreement < quant.min_agreement={least:g}": self.agreement >= least,
            f"KL > quant.max_kl={most:g}": self.kl <= most,
        }
        return [breach for breach, holds in checks.items() if not holds]

    def __str__(self) -> str:
        return f"agreement {self.agreement:.3f} and KL {self.kl:.4f} on {self.answers} answers"
