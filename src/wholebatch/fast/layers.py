"""The rewrites of single layers that a model allows."""

from collections.abc import Collection

from wholebatch._patch import Swap, swapped
from wholebatch.fast import gate, lora, norm, rotary
from wholebatch.fast.patch import Rewrite, Unsupported, trial
from wholebatch.fast.verify import Verifier

REWRITES = {"lora": lora.rewrite, "norm": norm.rewrite, "rotary": rotary.rewrite, "gate": gate.rewrite}


class Layers:
    """Keeps each allowed rewrite that ran in the trial, and gave the model's own outputs there."""

    def __init__(self, verifier: Verifier, allowed: Collection[str]) -> None:
        self.rewrites: dict[str, Rewrite] = {}
        self.refusals: list[str] = []
        for name in (name for name in REWRITES if name in allowed):
            rewrite = REWRITES[name](verifier.model)
            try:
                if swaps := rewrite.swaps():
                    with trial(), swapped(swaps):
                        verifier.compare(verifier.probe.run(verifier.forward, verifier.inputs))
            except Unsupported as reason:
                self.refusals.append(f"runs without the rewrite `{name}`, because {reason}")
            else:
                self.rewrites |= {name: rewrite} if rewrite.used else {}

    def swaps(self) -> list[Swap]:
        return [swap for rewrite in self.rewrites.values() for swap in rewrite.swaps()]
