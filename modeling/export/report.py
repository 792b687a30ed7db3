"""The record of how an FP4 model was made, and how it did at the fidelity gate."""

from dataclasses import asdict, dataclass

from modeling.kinds.base import Fidelity
from modeling.kinds.proof import Proof


@dataclass(frozen=True)
class Quantization:
    method: str
    held_out_error: dict[str, float]  # of each method, where several were tried
    calibration_tokens: int
    dense_layers: dict[str, str]  # those that stay in BF16, each with the reason


@dataclass(frozen=True)
class KeptDense:
    """Holds the blocks that went back to BF16 after the gate had failed."""

    blocks: list[str]
    share: float  # of the quantised weights
    before: Fidelity


@dataclass(frozen=True)
class GateReport:
    fidelity: Fidelity
    quantization: Quantization | None  # None for weights that came in FP4 already
    kept_dense: KeptDense | None = None
    proof: Proof | None = None

    def to_json(self) -> dict[str, object]:
        report = asdict(self.fidelity) | (asdict(self.quantization) if self.quantization else {"method": "stored"})
        if self.kept_dense:
            report["kept_dense"] = asdict(self.kept_dense)
        return report
