"""Programs that were written against a release keep working. Never change surface-*.json: a release printed it."""

import dataclasses
import json

import pytest
from helpers import ROOT
from surface import find, flags_of, parameters

RELEASES = [json.loads(path.read_bytes()) for path in sorted(ROOT.glob("tests/surface-*.json"))]
each_release = pytest.mark.parametrize("release", RELEASES)


def still_fits(old, new):
    """Every old call means the same: a parameter may gain a default, and optional ones may follow."""
    kept = len(new) >= len(old) and all(b == a or b.startswith(f"{a}=") for a, b in zip(old, new, strict=False))
    return kept and all("=" in added for added in new[len(old) :])


def test_what_counts_as_a_break():
    assert still_fits(["a", "b=1"], ["a=0", "b=1", "c=2"])
    assert not any(still_fits(["a", "b=1"], new) for new in (["a"], ["x", "b=1"], ["a", "b=2"], ["a", "b=1", "c"]))


@each_release
def test_every_name_is_there_and_takes_the_same_calls(release):
    found = {name: parameters(find(name)) for name in release["names"]}
    assert not {name: found[name] for name, old in release["names"].items() if old and not still_fits(old, found[name])}


@each_release
def test_typed_values_keep_their_fields(release):
    for name, fields in release["fields"].items():
        assert [field.name for field in dataclasses.fields(find(name))][: len(fields)] == fields


@each_release
@pytest.mark.parametrize("command", ["train", "lamol", "evaluate", "ask", "report"])
def test_every_flag_is_there_with_its_choices_and_default(release, command):
    old, new = release["commands"][command], flags_of(command)
    assert old["defaults"].items() <= new["defaults"].items()
    for flag, (n_values, choices) in old["flags"].items():
        assert new["flags"][flag][0] == n_values and set(choices) <= set(new["flags"][flag][1])
