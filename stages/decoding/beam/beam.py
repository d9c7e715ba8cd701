"""A beam of a search: made by the dispatcher, carried by the scheduler, and extended by the sampler."""

from dataclasses import dataclass

from ...requests.request import Token


@dataclass(frozen=True, slots=True, eq=False)
class Beam:
    """Its last token, and the beam that it grew from. The root is the prompt, and has neither."""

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
