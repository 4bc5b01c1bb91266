"""What a compile is for: its TOSA specification, and the options."""

from __future__ import annotations

import dataclasses
import enum

from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa.specification import TosaSpecification

from etnpu.exir import options as install_options
from etnpu.exir.options import Options


class Profile(enum.Enum):
    """What a rule can be for. The values are the manual's words."""

    EVERY = "every TOSA profile"
    FP = "the FP profile"
    ONLY_FP = "the FP profile without INT"
    ETHOS = "Ethos-U"
    U55 = "Ethos-U55 and U65"
    U85 = "Ethos-U85"


@dataclasses.dataclass(frozen=True)
class Target:
    spec: TosaSpecification | None = None  # None where the step is the same for all.
    options: Options = dataclasses.field(default_factory=install_options.current)

    @property
    def is_u85(self) -> bool:
        """Arm's passes are told the TOSA profile and its extensions, but not the NPU."""
        return repr(self.spec) == repr(EthosUCompileSpec("ethos-u85-256").tosa_spec)

    @property
    def traits(self) -> frozenset[Profile]:
        if self.spec is None:
            return frozenset({Profile.EVERY})
        has = {
            Profile.FP: self.spec.support_float(),
            Profile.ONLY_FP: not self.spec.support_integer(),
            Profile.ETHOS: self.spec.is_U55_subset or self.is_u85,
            Profile.U85: self.is_u85,
            Profile.U55: self.spec.is_U55_subset,
        }
        return frozenset({Profile.EVERY, *(profile for profile, holds in has.items() if holds)})
