"""A scan by itself: no engine runs, and nothing is stored."""

from moecheck.checks.judging import judge
from moecheck.checks.scan import ScanPlan
from moecheck.compare.verdict import Verdict
from moecheck.engines.model_files import ModelFiles
from moecheck.store.ran import Ran
from moecheck.store.snapshot import Manifest, Measurement, Snapshot


def scan(checkpoint: str, original: str | None = None, revision: str | None = None) -> Verdict:
    files = ModelFiles(checkpoint, revision)
    plan = ScanPlan(files, original)
    measurement = Measurement(plan.header)
    list(plan.measure(measurement))
    stored = files.stored
    ran = Ran(model=files.portable_name, quant=stored.quant, activations=stored.activations, kv_cache=stored.kv_cache)
    manifest = Manifest(requested={"model": files.portable_name, "revision": revision}, ran=ran)
    return judge(None, Snapshot(manifest, {"scan": measurement}))
