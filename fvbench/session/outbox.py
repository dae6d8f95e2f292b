"""What a process that runs cases tells the one that writes the reports."""

from collections.abc import Sequence

from fvbench.results.records import Case, ModelRecord, Record, Results
from fvbench.study.design import CaseId
from fvbench.study.provenance import empty_results
from fvbench.study.study import Study


class News(Record):
    frame: Results | None = None
    """All but the models and cases; sent once."""
    models: list[ModelRecord] = []
    cases: list[Case] = []
    verdicts: list[str] = []
    """Statuses that the gate gave."""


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
            if case.model not in self._sent and (record := study.model_record(case.model)):
                self._news.models.append(record)
            self._sent |= {case, case.model}

    def add_verdict(self, status: str) -> None:
        self._news.verdicts.append(status)

    def take(self) -> str:
        """JSON, or "" if there is nothing new."""
        news, self._news = self._news, News()
        return news.model_dump_json() if news.cases or news.verdicts else ""
