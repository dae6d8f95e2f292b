"""Tests that take long run only when `-m` names their marker."""

pytest_plugins = ["pytester"]

_ON_REQUEST = ("slow", "vllm")


def pytest_collection_modifyitems(config, items):
    unasked = [name for name in _ON_REQUEST if name not in config.option.markexpr]
    left_out = {item for item in items if any(map(item.get_closest_marker, unasked))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
