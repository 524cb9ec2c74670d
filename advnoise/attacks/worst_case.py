from dataclasses import dataclass

from advnoise.attacks.apgd import APGD


@dataclass(frozen=True, kw_only=True)
class WorstCase(APGD): ...
