"""Saying how two protocols differ."""

from collections.abc import Mapping


def differences(new: Mapping[str, object], old: Mapping[str, object]) -> str:
    """The keys that differ, each with both values; empty when the two are equal."""
    return ", ".join(
        f"{key} (was {old.get(key, 'unset')}, now {new.get(key, 'unset')})"
        for key in sorted({*new, *old})
        if new.get(key) != old.get(key)
    )
