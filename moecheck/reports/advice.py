"""What a reader who has never heard of moecheck needs first: the cause, the next step, and what each check is."""

import shlex
from pathlib import PurePath

from moecheck.causes import Cause
from moecheck.compare.verdict import INCONCLUSIVE, CheckResult, Finding, Verdict

PURPOSE = "moecheck tests whether a Mixture-of-Experts model computes what it should, on a given kernel and precision."
CHECKS = {
    "audit": "Runs each Mixture-of-Experts layer alone, and compares it with an fp32 computation from the checkpoint.",
    "trace": "Copies what enters and leaves each layer in the server's own steps, and compares every layer with an "
    "fp32 computation on the same inputs.",
    "scan": "Reads the checkpoint's configuration, weights and scales, without running the model.",
    "replay": "Feeds the model fixed texts, and compares its next-token probabilities with the baseline's, a stored "
    "run that is trusted. KL is their distance: 0 if they are the same.",
    "golden": "Has the model answer fixed prompts at several batch sizes. It reads the replies for garbling, and "
    "compares them with each other and with the baseline's, a stored run that is trusted.",
    "serving": "Sends traffic like users': chats, long prompts, sampling, shared prefixes and full batches. It scores "
    "each reply again, alone, to see whether the model would have written it.",
    "speculation": "Tests that speculative decoding leaves the output unchanged, and accepts as many drafts as before.",
    "ran": "Compares the backend, precision and model that really ran with those that were asked for.",
    "process": "Watches the process that runs the kernel for crashes and hangs.",
}
TASK = (
    "Scores the model's answers to a benchmark, and compares them item by item with the baseline's, a stored run "
    "that is trusted. p is the chance of such a result from noise alone: it fails at or under its limit."
)
# These explain any other check's failure, and all but the last say where it lies.
LEADING = ("audit", "audit-after-load", "scan", "trace", "ran")

IN_THE_CHECKPOINT = "The checkpoint itself is wrong, whatever kernel runs it. Quantize or download it again."
IN_THE_CONFIG = "An engine builds the model that config.json describes. Correct that file, and scan again."
BY_SOURCE = {
    "checkpoint": IN_THE_CHECKPOINT,
    "weights": "The weights in memory are not the checkpoint's. Look at the code that loads or quantizes them.",
    "router": "Look at the router: how it scores, chooses and weights experts. The experts' kernel is not the cause.",
    "block": "Look at the code around the kernel: the routed scale, the shared expert and the sum over the ranks.",
    "inputs": "Look at what runs before that layer's experts: attention, the norms and the embedding.",
    "attention": "Look at that layer's attention: its input norm, projections, rotary angles, kernel and KV cache.",
    "norm": "Look at that norm: its weights as they are loaded, its epsilon, and any kernel that it is fused into.",
    "dense": "Look at the kernel of the dense matrices, and at how their weights are loaded or quantized.",
    "head": "Every layer is right. Look at the head's matrix, at what scales the logits, and at the sampler.",
}
_STEPS = {
    "Look in the kernel for a scale or a sum over ranks that is applied twice, or not at all.": (
        Cause.SCALED,
        Cause.EXPERTS_SCALED,
        Cause.GLOBAL_SCALE_DROPPED,
        Cause.WRONG_SCALES,
    ),
    "Look at how the kernel maps an expert's id to its weights and its rows.": (
        Cause.EXPERT_DEAD,
        Cause.EXPERTS_SWAPPED,
    ),
    "Look at the map from experts' ids to a rank's own, and at how the kernel applies it.": (Cause.WRONG_EXPERT_MAP,),
    "Look at whether that kernel's library is installed and switched on. The report names those that ran.": (
        Cause.KERNEL_DID_NOT_RUN,
    ),
    "Look at the order in which the kernel reads the weights.": (Cause.GATE_UP_SWAPPED, Cause.WRONG_LAYOUT),
    "Compare the kernel's activation, clamp and biases with the model's config.json.": (
        Cause.WRONG_ACTIVATION,
        Cause.BIAS_DROPPED,
    ),
    "Look at the kernel's loop bounds, tile edges and padding.": (
        Cause.INPUTS_DROPPED,
        Cause.ROWS_DROPPED,
        Cause.ROWS_REPEATED,
    ),
    "Look at where the kernel multiplies by the router's weights.": (
        Cause.ROUTER_WEIGHT_MISPLACED,
        Cause.WEIGHTS_NOT_PERMUTED,
    ),
    "Look in the kernel for a race, or for a buffer that is read before it is cleared.": (
        Cause.STALE_ROWS,
        Cause.NOT_REPEATABLE,
    ),
    "Compare the precision that the kernel computes in with the one that it declares.": (
        Cause.LOW_PRECISION,
        Cause.ACTIVATIONS_UNQUANTIZED,
    ),
    "Look for an overflow, a zero scale, or memory that is never written.": (Cause.NON_FINITE,),
    "Make the kernel leave its arguments unchanged.": (Cause.INPUTS_CHANGED,),
    "Fix the kernel where the message points, and run the same command again.": (Cause.KERNEL_RAISES, Cause.CRASH),
    "Find what the wrong rows have in common: an expert, a position or the call's size.": (Cause.UNEXPLAINED,),
    "Look at the all-reduce before that layer, and at any kernel that it is fused into.": (Cause.RANKS_DISAGREE,),
    "Give the server's log, or remove fail_on_unverified from the recipe.": (Cause.UNVERIFIED,),
    "Give that check what it lacks, or remove fail_on_skipped from the recipe.": (Cause.SKIPPED,),
    "Look at what differs between the two paths: the KV cache, captured graphs, or a kernel for few tokens.": (
        Cause.DECODE_DIFFERS_FROM_PREFILL,
        Cause.DEPENDS_ON_BATCH_SIZE,
    ),
    "Look at the sampler, and turn off any penalty that the server applies by default.": (Cause.NOT_GREEDY,),
    "Look at the sampler, and at what differs from a prefill of one request: the KV cache, graphs and the batch.": (
        Cause.UNLIKELY_TOKENS,
    ),
    "Look at how the sampler applies the temperature.": (Cause.WRONG_TEMPERATURE,),
    "Look at the rotary angles and their scaling, the attention window, and the KV cache's block table.": (
        Cause.CONTEXT_HARMS,
    ),
    "Look at the server's chat template and its tokenizer.": (Cause.WRONG_PROMPT,),
    "Look at the detokenizer, and at the parsers for reasoning and tool calls.": (Cause.WRONG_TEXT,),
    "Look at the parser for tool calls, and at the backend that constrains them.": (Cause.BAD_TOOL_CALL,),
    "Look at the drafter, and at the code that verifies its tokens.": (
        Cause.NOTHING_ACCEPTED,
        Cause.SPECULATION_CHANGES_OUTPUT,
        Cause.ACCEPTANCE_LENGTH_FELL,
    ),
    "Two ways of running this model disagree, so one is broken. `moecheck audit` tests one backend alone.": (
        Cause.BACKENDS_DISAGREE,
    ),
}
BY_CAUSE: dict[str, str] = {cause: step for step, causes in _STEPS.items() for cause in causes}
NO_VERDICT = "This says nothing for or against the model. Remove that cause, and run the same command again."
SOMETHING_ELSE_RAN = (
    "This run did not test what was asked for. Correct the installation or the engine's settings, or ask for what ran."
)


def lead(verdict: Verdict) -> list[tuple[str, str]]:
    """The cause and the next step, each with its label. A pass has neither."""
    decisive = [check for check in verdict.checks if check.status == verdict.outcome != "pass"]
    if not decisive:
        return []
    decisive.sort(key=lambda check: check.is_inconclusive)  # more items do not help a check that could not run
    check = next((check for name in LEADING for check in decisive if check.name == name), decisive[0])
    # The audit sees such a fault only in the shared experts.
    check = next((each for each in decisive if any(found.source == "dense" for found in each.findings)), check)
    cause = ("Cause", f"{check.name}: {check.findings[0].message if check.findings else check.summary}")
    if _is_a_cell(check):
        return [cause]
    if check.is_inconclusive:
        return [cause, ("Next step", _settling(verdict, check))]
    if not check.findings:
        return [cause, ("Next step", NO_VERDICT)]
    finding = check.findings[0]
    steps = [
        _injection(verdict),
        _where_to_look(verdict, check, finding),
        _when(finding),
        _reproduction(verdict, check),
    ]
    return [cause, ("Next step", " ".join(filter(None, steps)))]


def what_it_is(check: CheckResult) -> str:
    """Empty for a check that did not fail."""
    if check.status != "fail" or _is_a_cell(check):
        return ""
    return CHECKS.get(check.name.removesuffix("-after-load"), TASK)


def _is_a_cell(check: CheckResult) -> bool:
    """A night's checks are whole runs, each with a verdict of its own."""
    return "night" in check.metrics


def _settling(verdict: Verdict, check: CheckResult) -> str:
    items = check.metrics[INCONCLUSIVE]["items_needed"]
    has_baseline, has_rule_out = "baseline_score" in check.metrics, "drop_bound" in check.metrics
    if items is None and not has_baseline:
        return "Record a baseline of the model that you trust with `moecheck record`, and run against that."
    if items is None:
        return "The drop lies too near `rule_out` and `allowed_drop` to tell. Set them further apart."
    if not verdict.requested:
        return f"Run lm-eval on about {items} items for both models, and compare those samples."
    step = f"Measure about {items} items: raise the task's `limit`, or its `repeats` if it has no more items."
    if has_baseline:
        step += " The baseline needs them too: `moecheck record --force` on the model that you trust."
    if has_rule_out:
        return f"{step} A larger `rule_out` takes fewer."
    return f"{step} Or run `replay` against a baseline beside the task: it shows a changed model on far less text."


def _injection(verdict: Verdict) -> str:
    return "A fault was injected on purpose, so try without it first." if verdict.requested.get("inject") else ""


def _where_to_look(verdict: Verdict, check: CheckResult, finding: Finding) -> str:
    if finding.cause == Cause.CONFIG_DIFFERS:
        return IN_THE_CONFIG
    if check.name == "scan":
        return IN_THE_CHECKPOINT
    if finding.source in BY_SOURCE and finding.cause != Cause.RANKS_DISAGREE:
        return BY_SOURCE[finding.source]
    if step := BY_CAUSE.get(Cause.SCALED if finding.factor is not None else finding.cause or ""):
        return step
    if check.name in ("audit", "audit-after-load", "trace"):
        return "Look in the kernel at the part that the cause names."
    if check.name == "ran":
        return SOMETHING_ELSE_RAN
    return " ".join(filter(None, [_narrowing(verdict), _accepting(verdict)]))


def _when(finding: Finding) -> str:
    return (
        f"It is wrong only {', '.join(finding.conditions)}, so begin with what runs there."
        if finding.conditions
        else ""
    )


def _narrowing(verdict: Verdict) -> str:
    """For a changed output, which does not tell its cause."""
    audit = next((check.status for check in verdict.checks if check.name == "audit"), None)
    trace = next((check for check in verdict.checks if check.name == "trace"), None)
    if trace and trace.status == "pass" and "head" in trace.metrics["claims"]:
        step = "The trace found every layer true to this checkpoint, so look at the baseline's weights and precision."
    elif trace is None and audit == "pass" and verdict.ran.engine in ("vllm", "sglang"):
        step = "The audit found the experts correct. Run `moecheck trace` on the same target, which checks the rest."
    elif audit == "pass":
        step = "The audit found the experts correct, so look at the rest: the checkpoint, attention and the sampler."
    elif audit is None and verdict.ran.engine in ("transformers", "vllm", "sglang"):
        step = "Run `moecheck audit` on the same target: if a kernel is wrong, it names the layer and the expert."
    else:
        step = "Read the replies, and look at what has changed in the weights, the engine or its settings."
    if verdict.changed_libraries:
        step += f" The baseline has other versions of {', '.join(verdict.changed_libraries)}."
    return step


def _accepting(verdict: Verdict) -> str:
    if not (verdict.baseline and verdict.requested) or verdict.requested.get("inject"):
        return ""
    return "If the change is meant, `moecheck accept RUN --force --reason TEXT` makes a finished run the baseline."


def _reproduction(verdict: Verdict, check: CheckResult) -> str:
    if verdict.snapshot and (requests := check.metrics.get("trigger_file")):
        file = shlex.quote(str(PurePath(verdict.snapshot, requests)))
        return f"`moecheck run --requests {file}` sends it again, with this run's recipe, target and server flags."
    files = check.metrics.get("reproduction")
    if not (files and verdict.snapshot):
        return ""
    if "reproduce.py" in files:
        script = shlex.quote(str(PurePath(verdict.snapshot, "reproduce.py")))
        what = "without the injected fault" if verdict.requested.get("inject") else "and shows its wrong rows"
        return f"`python {script}` repeats the smallest failing call, {what}."
    return f"The smallest failing call is in {PurePath(verdict.snapshot, files[0])}."
