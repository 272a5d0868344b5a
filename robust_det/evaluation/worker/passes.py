"""The passes of a job over the data, and the record that closes a job of several rounds."""

from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace as amended

from robust_det.analysis.tally import EFFORT
from robust_det.attacks.rounds import Round
from robust_det.runs.schema import CLEAN, Job, Record, Scored


@dataclass(frozen=True)
class Pass:
    """One round of one job over the data."""

    job: Job
    round: Round = Round()
    basis: str = ""  # the digest of the earlier rounds

    @property
    def key(self) -> str:
        return self.job.round_key(self.round.index)

    @property
    def is_last(self) -> bool:
        return self.key == self.job.key

    @property
    def gives_results(self) -> bool:
        """Whether its attacked images may be the job's results, and not just inform a later round."""
        if self.job.converges:
            return self.round.index > 0  # round 0 only scores the clean images
        return self.is_last and self.key != CLEAN


CLEAN_PASS = Pass(Job(CLEAN, key=CLEAN))


def closing_record(pass_: Pass, image: int, by_round: dict[int, Record]) -> Record:
    """Return an image's final record: a copy of its best round's, with the best after each earlier step."""
    best_round_by_step = [choice[image] for choice in pass_.round.choices]
    *before, chosen = best_round_by_step
    steps: list[Scored | None] = []
    for previous, index in pairwise([-1, *before]):
        record = by_round[index]
        is_repeat = index == previous
        steps.append(None if is_repeat else Scored(record.labels, record.scores, record.matches))
    no_effort = dict.fromkeys(EFFORT, 0) | {"over_budget": False}  # the rounds' records count it
    return amended(
        by_round[chosen],
        attack=pass_.key,
        from_round=chosen,
        converged=pass_.round.converged,
        steps=steps,
        masked=None,
        **no_effort,
    )
