"""From pytest's options and hooks to a design and a gate."""

import itertools
from pathlib import Path
from typing import Any

import pytest

from fvbench.errors import FvbenchError
from fvbench.files import BUNDLED
from fvbench.results.baseline import Baseline
from fvbench.results.gate import Gate
from fvbench.study.design import Design
from fvbench.suite import load_suite, parse_assignments


def design_of(config: pytest.Config) -> Design:
    option = config.option
    flags: dict[str, Any] = {
        "models": option.fv_model,
        "tasks": option.fv_task,
        "task_dirs": option.fv_task_dir,
        "profile": option.fv_profile,
        "filter": option.fv_filter,
        "corpus": option.fv_corpus,
        "top_heads": parse_assignments(option.fv_top_heads),
        "vllm": {"url": option.fv_vllm_url} if option.fv_vllm_url else None,
    }
    given = {key: value for key, value in flags.items() if value not in (None, [], {})}
    suite = load_suite(option.fv_suite, parse_assignments(option.fv_set), given)
    presentations = list(itertools.chain(*config.hook.pytest_fvbench_presentations()))
    variants = list(itertools.chain(*config.hook.pytest_fvbench_variants()))
    return Design(suite, presentations, variants)


def folder(config: pytest.Config, path: Path) -> Path:
    """Tests may change the working directory; the user meant the one that they started in."""
    return config.invocation_params.dir / path.expanduser()


def baseline_path(config: pytest.Config) -> Path:
    return folder(config, config.option.fv_baseline or config.option.fv_reports / "baseline.json")


def gate_of(config: pytest.Config, design: Design) -> tuple[Gate | None, str]:
    """The gate, if there is one, and a line about it."""
    option, path, suite = config.option, baseline_path(config), design.suite
    asked = option.fv_baseline or option.fv_baseline_model
    if option.fv_update_baseline:
        if path.exists():
            Baseline.load(path)  # refuse before the work, not after it
        return None, f"will be recorded in {path}"
    if not asked and not path.exists():
        return None, "none"
    baseline = Baseline.load(path)
    if not asked and (other := _of_another_study(path, baseline, design)):
        return None, f"{path} is not comparable ({other}), so nothing is gated"
    against = {suite.model_names[-1]: option.fv_baseline_model} if option.fv_baseline_model else {}
    if not against and not {entry.model for entry in baseline.cases} & {*suite.model_names}:
        message = f"{path} has none of this run's models"
        if asked:
            raise FvbenchError(f"{message}; name the one to hold against with --fv-baseline-model")
        return None, f"{message}, so nothing is gated"
    return Gate(baseline, suite.model_names, against, suite.tolerance), str(path)


def _of_another_study(path: Path, baseline: Baseline, design: Design) -> str:
    """Why a baseline that nobody asked for has nothing to say about this run; else ""."""
    if baseline.profile != design.suite.profile or baseline.task_names() - {*design.tasks}:
        return "another profile or other tasks"
    # A clone comes with the default suite's baseline. Trying other settings there is no failure.
    if path.resolve() == (BUNDLED / "reports" / "baseline.json").resolve():
        protocols = (design.protocol(case.task, case.variant) for case in design.cases())
        if design.suite != load_suite() and not any(
            p in baseline.protocols.values() for p in protocols
        ):
            return "it is the default suite's"
    return ""
