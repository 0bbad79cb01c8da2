"""A check is one module and one line in the registry. This module is such a check."""

from pathlib import Path

import pytest
import scripted
from test_bad_input import refused

from moecheck.checks import registry
from moecheck.compare.verdict import CheckResult, Finding
from moecheck.store.folder import write_snapshot
from moecheck.store.snapshot import CheckHeader
from moecheck.store.validation import Stored


class LengthRecord(Stored):
    tokens: int


class LengthPlan:
    def __init__(self, engine):
        self.header, self._engine = CheckHeader(kind="context"), engine

    def measure(self, into):
        into.records.append({"tokens": self._engine.context_length})
        into.header.complete = True
        yield

    def measure_noise(self, measured):
        pass


def plan(name, recipe, engine):
    return LengthPlan(engine)


def validate(measurement):
    for record in measurement.records:
        LengthRecord.model_validate(record)


def judge(name, measured, context):
    result = CheckResult(name, "the context's length")
    if context.baseline and context.baseline.records != measured.records:
        result.findings.append(Finding("The context has another length."))
    return result


@pytest.fixture
def recipe(moecheck, monkeypatch):
    scripted.install(monkeypatch)
    monkeypatch.setitem(registry.MODULES, "context", __name__)
    path = scripted.write_recipe(scripted.Script(), checks=["context"])
    assert moecheck("record", path, "--baseline", "baseline").code == 0
    return path


def store_length(tokens):
    snapshot = registry.read_snapshot(Path("baseline"))
    snapshot.measurements["context"].records[0]["tokens"] = tokens
    write_snapshot(snapshot, Path("baseline"))


def test_it_is_recorded_and_judged(moecheck, recipe):
    assert moecheck("run", recipe, "--baseline", "baseline", "--out", "run").code == 0
    store_length(1)
    assert moecheck("diff", "baseline", "run").code == 1


def test_its_own_record_type_refuses_a_damaged_snapshot(moecheck, recipe):
    store_length("many")
    refused(moecheck("run", recipe, "--baseline", "baseline", "--json"), "damaged", "'tokens'")


def test_a_snapshot_with_a_check_of_an_unknown_kind_is_refused(moecheck, recipe, monkeypatch):
    monkeypatch.delitem(registry.MODULES, "context")
    refused(moecheck("diff", "baseline", "baseline", "--json"), "damaged", "no check of kind 'context'")
