"""Where the registry and the artifacts are. This travels to every process that needs them."""

import os
from dataclasses import dataclass
from pathlib import Path

from conf.home import home
from registry.artifacts import Artifacts
from registry.store import Registry


@dataclass(frozen=True)
class Stores:
    home: Path
    registry_url: str
    artifacts_url: str

    @classmethod
    def from_environment(cls) -> "Stores":
        artifacts = os.environ.get("SEATRIAL_ARTIFACTS") or str(home() / "artifacts")
        return cls(
            home(),
            os.environ.get("SEATRIAL_REGISTRY") or f"sqlite:///{home() / 'registry.db'}",
            artifacts if "://" in artifacts else str(Path(artifacts).expanduser().absolute()),
        )

    def registry(self) -> Registry:
        return Registry(self.registry_url)

    def artifacts(self) -> Artifacts:
        return Artifacts(self.artifacts_url)
