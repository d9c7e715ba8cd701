"""How many tokens are worth drafting."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_LEAST_GAIN = 1.05  # Drafting gives up the overlap of steps.


@dataclass(slots=True)
class Acceptance:
    """The recent share of drafts that were right."""

    rate: float
    weight: int = 8  # How many drafts the rate stands for.

    def observe(self, accepted: bool) -> None:
        self.weight = min(self.weight + 1, 40)
        self.rate += ((1.0 if accepted else 0.0) - self.rate) / self.weight

    def relax(self, towards: float, share: float) -> None:
        """Forgets a little, so that a drafter that has stopped tries again one day."""
        self.rate += (towards - self.rate) * min(1.0, share)


@dataclass(frozen=True, slots=True)
class DraftBudget:
    most: int  # How many tokens one sequence may draft in one step.
    free_rows: int  # A step of n tokens takes about free_rows + n times as long as each token adds.
    step_rows: int

    def depth(self, chances: Iterable[float], load: int, drafting_cost: float = 0) -> tuple[int, float]:
        """The best number of drafts in a step of `load` tokens, and the share of time that it saves.

        `chances` are those of each draft if all before it are right. `drafting_cost` is in steps a draft.
        """
        cost = drafting_cost + load / (self.free_rows + load)
        best, best_gain, reached, tokens = 0, _LEAST_GAIN, 1.0, 1.0
        for depth, chance in zip(range(1, min(self.most + 1, self.step_rows // load)), chances, strict=False):
            reached *= chance
            tokens += reached
            if (gain := tokens / (1 + depth * cost)) > best_gain:
                best, best_gain = depth, gain
        return best, 1 - 1 / best_gain if best else 0.0


def verdicts(drafts: list[int], drawn: list[int]) -> Iterator[bool]:
    """Whether each draft was right, up to the first that was not."""
    for draft, token in zip(drafts, drawn, strict=False):
        yield draft == token
        if draft != token:
            return
