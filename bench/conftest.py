"""The speed benchmarks run only under `-m speed`, and end with a table of their figures."""

from tabulate import tabulate


def pytest_configure(config):
    config.addinivalue_line("markers", "speed: a benchmark; left out unless -m names it")


def pytest_collection_modifyitems(config, items):
    if "speed" not in config.option.markexpr:
        left_out = [item for item in items if item.get_closest_marker("speed")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("speed")]


def pytest_terminal_summary(terminalreporter):
    rows = [
        (report.head_line if index == 0 else "", name, value)
        for report in terminalreporter.getreports("passed")
        if "speed" in report.keywords
        for index, (name, value) in enumerate(report.user_properties)
    ]
    if rows:
        terminalreporter.section("speed")
        terminalreporter.write_line(tabulate(rows, disable_numparse=True))
