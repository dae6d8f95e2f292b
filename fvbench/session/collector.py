"""Gathers the cases of all workers, and ends the run with reports and a summary."""

from collections import Counter

import pytest

from fvbench.errors import FvbenchError
from fvbench.report.summary import summary
from fvbench.report.writing import append_step_summary, write_reports
from fvbench.results.baseline import update_baseline
from fvbench.results.findings import all_findings
from fvbench.results.records import Case, ModelRecord, Results
from fvbench.session.options import baseline_path, folder
from fvbench.session.outbox import News


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._frame: Results | None = None
        self._models: dict[str, ModelRecord] = {}
        self._cases: dict[tuple[str, str, str], Case] = {}
        self._verdicts: Counter[str] = Counter()
        self.lines: list[str] = []

    def add(self, text: str) -> None:
        news = News.model_validate_json(text)
        self._frame = self._frame or news.frame
        self._models |= {record.name: record for record in news.models}
        self._cases |= {(case.model, case.task, case.variant): case for case in news.cases}
        self._verdicts.update(news.verdicts)

    def finish(self, session: pytest.Session) -> None:
        if self._frame is None or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            return
        models, cases = dict(sorted(self._models.items())), sorted(self._cases.items())
        results = self._frame.model_copy(update={"models": models, "cases": [c for _, c in cases]})
        try:
            self._conclude(results)
        except FvbenchError as error:
            self.lines.append(f"FAILED: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _conclude(self, results: Results) -> None:
        self.lines.append(summary(results))
        if not any(case.measurements for case in results.cases):
            raise FvbenchError("nothing was measured; earlier reports are left as they were")
        self.lines += ["", *_findings(results)]
        self.lines += [
            f"{m.name}: filter {m.filter}, {m.executor}" for m in results.models.values()
        ]
        reports = folder(self._config, self._config.option.fv_reports)
        write_reports(results, reports)
        append_step_summary(results)
        self.lines.append(f"reports: {reports / 'report.html'}, results.csv and more beside it")
        if self._config.option.fv_update_baseline:
            update_baseline(baseline_path(self._config), results)
            self.lines.append(f"baseline updated: {baseline_path(self._config)}")
        if self._verdicts:
            counts = ", ".join(f"{n} {status}" for status, n in sorted(self._verdicts.items()))
            self.lines.append(f"gate: {counts}")
        # The tests of findings measure cases too, but do not fail for them.
        if broken := sorted({case.model for case in results.cases if case.error}):
            raise FvbenchError(f"cases of {', '.join(broken)} ended in an error")
        if self._verdicts["not comparable"]:
            raise FvbenchError(
                "the baseline is not comparable with this run (-rs shows why); "
                "record a new one with --fv-update-baseline"
            )


def _findings(results: Results) -> list[str]:
    return [
        f"finding {finding.number}, {finding.subject}: {finding.verdict}"
        for finding in all_findings(results)
        if finding.estimate
    ]
