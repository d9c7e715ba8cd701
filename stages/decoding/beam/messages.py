"""What the three parts of a beam search tell each other."""

from dataclasses import dataclass

from ...requests.request import Token
from ...step.heads.interface import Outcome
from ...step.heads.sampling import Sampling
from ...step.output import Section


@dataclass(frozen=True, slots=True, eq=False)
class Beam:
    """A beam is its last token, and the beam that it grew from. The root is the prompt, and has neither."""

    parent: "Beam | None" = None
    token: Token | None = None
    total: float = 0.0  # The sum of its processed log-probabilities.

    def tokens(self) -> list[Token]:
        tokens, beam = [], self
        while beam.parent and beam.token:
            tokens.append(beam.token)
            beam = beam.parent
        return tokens[::-1]


ROOT = Beam()


@dataclass(frozen=True, slots=True)
class BeamSlice(Sampling):
    """The part of a round that is in one step: a draw for each beam, and the best continuations of all."""

    beams: tuple[Beam, ...]  # The whole round's beams, by the draws' sequence.
    candidates: Section  # CANDIDATE records, the best first.


@dataclass(frozen=True, slots=True, kw_only=True)
class NextRound(Outcome):
    beams: tuple[Beam, ...]  # None are left when the search has ended.
