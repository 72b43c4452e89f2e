"""The settings of `hvdtrain cosmogan`. Names and defaults are those of MustafaMustafa/cosmoGAN."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Self

from hvdtrain import InputError
from hvdtrain.files.locations import Location
from hvdtrain.workloads.settings import Settings, TrainingSettings, flag_of, setting

_IGNORED = "has no effect; the original's scripts pass it"


@dataclass(frozen=True, kw_only=True)
class TrainSettings(TrainingSettings):
    data: Path | None = setting(None, "a .npy file of maps (default: log-normal fields)", alias="datafile")
    run_dir: Location | None = setting(None, "the folder to write to, and to resume from, in place of the next two")
    checkpoint_dir: Location = setting(Path("runs"), "the folder that holds experiments")
    experiment: str = setting("cosmogan", "the name of this one")
    scale: str = setting("none", "how to bring the data within tanh's reach", choices=("none", "clip", "linear", "log"))
    augment: bool = setting(False, "turn and mirror each map at random")
    epoch: int = setting(25, "passes over the maps", least=1, alias="epochs")
    batch_size: int = setting(64, "real maps a step, over all ranks", least=1)
    learning_rate: float = setting(2e-4, "of both Adam optimizers", least=0)
    decay_epochs: int = setting(0, "the rate falls to zero over this many last epochs", least=0)
    beta1: float = setting(0.5, "Adam's momentum", least=0)
    beta2: float = setting(0.999, "the momentum of Adam's squares", least=0)
    flip_labels: float = setting(0.0, "the share of steps in which real and generated swap labels", least=0)
    output_size: int = setting(64, "the side of a map", least=2)
    c_dim: int = setting(1, "its channels", least=1)
    z_dim: int = setting(100, "the length of the noise", least=1)
    ng_layers: int = setting(4, "convolutions of the generator", least=1)
    nd_layers: int = setting(4, "convolutions of the discriminator", least=1)
    gf_dim: int = setting(64, "channels into the generator's last convolution", least=1)
    df_dim: int = setting(64, "channels out of the discriminator's first", least=1)
    kernel_size: int = setting(5, "of every convolution", least=2)
    leak: float = setting(0.2, "the slope of the discriminator's ReLU below zero", least=0)
    init_stddev: float = setting(0.02, "of the first weights", least=0)
    norm_momentum: float = setting(0.9, "of batch norm's moving statistics", least=0)
    norm_epsilon: float = setting(1e-5, "added to batch norm's variance", least=0)
    verbose: bool = setting(False, "print both losses at every step")
    save_every_step: bool = setting(False, "the same as --checkpoint-every 1")
    benchmark: bool = setting(False, "time --steps steps (default: 20) on synthetic maps, and write nothing")
    dataset: str | None = setting(None, _IGNORED)
    data_format: str | None = setting(None, _IGNORED, choices=("NHWC", "NCHW"))
    transpose_matmul_b: bool = setting(False, _IGNORED)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if "run_dir" in given and {"checkpoint_dir", "experiment"} & set(given):
            raise InputError("--run-dir names the folder, and so do --checkpoint-dir and --experiment; choose one way")
        return super().of({"checkpoint_every": 1, **given} if given.get("save_every_step") else given)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta1", "beta2", "leak", "norm_momentum"):
            if getattr(self, name) >= 1:
                raise InputError(f"{flag_of(name)} is {getattr(self, name)}; give less than 1")
        if self.flip_labels > 1:
            raise InputError(f"--flip-labels is {self.flip_labels}; give a probability, such as 0.01")
        if self.decay_epochs > self.epoch:
            raise InputError(f"--decay-epochs is {self.decay_epochs}; give at most the {self.epoch} of --epoch")
        if self.output_size % 2**self.ng_layers:
            raise InputError(
                f"{self.ng_layers} doublings cannot make maps of side {self.output_size}; "
                f"give an --output-size that {2**self.ng_layers} divides, or lower --ng-layers"
            )

    @property
    def folder(self) -> Location:
        return self.run_dir or self.checkpoint_dir / self.experiment


@dataclass(frozen=True, kw_only=True)
class SampleSettings(Settings):
    run_dir: Location = setting(MISSING, "the folder of the training run")
    count: int = setting(1000, "how many maps", least=1)
    output: Location | None = setting(None, "the .npy file (default: generated.npy in the run folder)")
    noise_seed: int = setting(0, "each map follows from this and its number", least=0, alias="seed")
    checkpoint: int | None = setting(None, "the step of the generator (default: the newest)", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_seed >= 2**32:
            raise InputError(f"--seed is {self.noise_seed}; give less than {2**32}")

    @property
    def file(self) -> Location:
        return self.output or self.run_dir / "generated.npy"


@dataclass(frozen=True, kw_only=True)
class ValidateSettings(Settings):
    run_dir: Location | None = setting(None, "the folder of a run, which supplies the defaults of the next four")
    data: Path | None = setting(None, "the real maps (default: the run's)", alias="datafile")
    generated: Location | None = setting(None, "the generated maps (default: generated.npy in the run folder)")
    output: Location | None = setting(None, "the JSON file of distances (default: validation.json)")
    plot: Location | None = setting(None, "the figure (default: validation.png)")
    channel: int = setting(0, "which channel to compare", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run_dir is None and not (self.data and self.generated):
            raise InputError("there is nothing to compare; give --run-dir, or both --data and --generated")
