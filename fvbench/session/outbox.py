"""What a process that runs cases tells the one that writes the reports."""

from collections.abc import Sequence

from fvbench.results.gate import Verdict
from fvbench.results.records import Case, ModelRecord, Record, Results
from fvbench.session.gating import Judged
from fvbench.study.design import CaseId
from fvbench.study.provenance import empty_results
from fvbench.study.study import Study


class News(Record):
    frame: Results | None = None
    """All but the models and cases; sent once."""
    models: list[ModelRecord] = []
    cases: list[Case] = []
    judged: list[Judged] = []


class Outbox:
    """Sends each record once, however many tests use it."""

    def __init__(self) -> None:
        self._news = News()
        self._sent: set[CaseId | str] = set()

    def add_cases(self, study: Study, cases: Sequence[CaseId]) -> None:
        if not self._sent:
            self._news.frame = empty_results(study.design)
        for case in cases:
            if case not in self._sent:
                self._news.cases.append(study.case(case))
            models = {
                case.model,
                *study.design.sources(case.model, study.design.variants[case.variant]),
            }
            self._news.models += filter(None, map(study.model_record, sorted(models - self._sent)))
            self._sent |= {case, *models}

    def add_verdict(self, case: CaseId, verdict: Verdict) -> None:
        self._news.judged.append(Judged(case, verdict))

    def take(self) -> str:
        """JSON, or "" if there is nothing new."""
        news, self._news = self._news, News()
        return news.model_dump_json() if news.cases or news.judged else ""
