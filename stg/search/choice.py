"""The plan that a job runs with: the one that it states, or else the planner's first."""

from dataclasses import dataclass

from stg.search.planner import Search
from stg.search.remedies import lightest, nothing_fits
from stg.search.space import Space
from stg.synth.job import DEGREES
from stg.synth.prediction import Prediction
from stg.synth.request import Request
from stg.synth.setup import make_setup
from stg.synth.strategy import stated_strategy


@dataclass(frozen=True)
class Choice:
    prediction: Prediction
    considered: int | None  # None where the job gave the plan itself
    place: int = 1


def choose(request: Request) -> Choice:
    if any(getattr(request.job, degree) is not None for degree in DEGREES):
        return Choice(Prediction(make_setup(request, stated_strategy(request.job))), None)
    return ranked(request, 1)[0]


def ranked(request: Request, top: int) -> list[Choice]:
    space = Space(request)
    predictions = Search(space).fastest(top) or [lightest(space)]
    if not predictions[0].fits:
        raise nothing_fits(request, predictions[0])
    considered = space.size
    return [Choice(prediction, considered, place) for place, prediction in enumerate(predictions, 1)]
