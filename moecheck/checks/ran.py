"""On every run: did the backend and the quantization that were asked for really run?"""

from moecheck.causes import Cause
from moecheck.compare.verdict import CheckResult, Finding, named
from moecheck.store.snapshot import Manifest


def judge_what_ran(manifest: Manifest, finished: bool) -> CheckResult:
    """A run that broke off may not have come to every layer, and that is no evidence of a bypass."""
    requested, ran = manifest.requested, manifest.ran
    backend = ran.backend
    findings = [Finding(mismatch.message, mismatch.cause) for mismatch in ran.mismatches]
    if finished and (layers := ran.layers_bypassed):
        message = f"In {named('layer', layers)}, calls did not reach backend '{backend}'."
        findings.append(Finding(message, Cause.BACKEND_DID_NOT_RUN, layers))
    if fallback := ran.fell_back_to:
        findings.append(Finding(f"Backend '{backend}' fell back to {fallback}.", Cause.BACKEND_FELL_BACK))
    if requested.get("no_delegate") and (others := ran.delegates_to):
        message = f"Backend '{backend}' hands its work to {', '.join(others)}, and --no-delegate forbids that."
        findings.append(Finding(message, Cause.BACKEND_DELEGATES))
    if layers := ran.layers_unquantized:
        message = f"In {named('layer', layers)}, expert weights are not {ran.quant}."
        findings.append(Finding(message, Cause.LEFT_UNQUANTIZED, layers))
    if manifest.fail_on_unverified and (unverified := ran.unverified):
        message = f"Unverified: {', '.join(unverified)}; and the recipe has fail_on_unverified."
        findings.append(Finding(message, Cause.UNVERIFIED))
    return CheckResult("ran", "something else ran than was asked for" if findings else "as asked", findings=findings)
