"""What `hvdtrain bench` is asked to time."""

from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.workloads.settings import Settings, setting

MODELS = ("mnist", "resnet50", "deep", "embedding", "transformer")


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    model: str = setting("mnist", f"{', '.join(MODELS)}, or the path of a .keras file")
    scaling: str = setting("both", "weak, strong or both", choices=("weak", "strong", "both"))
    per_rank: int | None = setting(None, "examples for each rank in weak scaling (default: by the model)", least=1)
    batch_size: int | None = setting(None, "examples in all in strong scaling (default: weak's largest)", least=1)
    seconds: float = setting(10.0, "about how long to time each case", least=0.1)
    output: Path = setting(Path("runs/bench"), "the folder for bench.json and bench.png")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model not in MODELS and not (self.model.endswith(".keras") and self.file.is_file()):
            raise InputError(f"--model is {self.model!r}; choose from {', '.join(MODELS)}, or name a .keras file")
        if self.batch_size and self.scaling == "weak":
            raise InputError("--batch-size is for strong scaling; for weak scaling, give --per-rank")

    @property
    def file(self) -> Path:
        return Path(self.model).expanduser()
