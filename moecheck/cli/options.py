"""Arguments that several commands share, and the Recipe that they make together."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from moecheck.errors import UsageError

if TYPE_CHECKING:
    from moecheck.config.recipe import Recipe
    from moecheck.supervision.supervisor import Supervisor

RecipeName = Annotated[
    str | None,
    Argument(
        metavar="[RECIPE]", help="The checks to run: a YAML file, or quick (the default), gsm8k, full or incident-N."
    ),
]
Model = Annotated[str | None, Option(metavar="ID_OR_DIR", help="A hub id or a folder. Default: Granite 3.1 1B-A400M.")]
Revision = Annotated[str | None, Option(metavar="NAME", help="The model's branch, tag or commit on the hub.")]
Backend = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The MoE kernel: a name from `moecheck backends`, file.py:function or module:function."
    ),
]
Quant = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        help="Quantize the experts: int8, int4, fp8, fp8-block, mxfp8, nvfp4, mxfp4, none, or a server's name.",
    ),
]
Dtype = Annotated[
    str | None, Option(metavar="NAME", help="fp32, bf16 or fp16. Default: fp32 on a CPU, else the checkpoint's.")
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, auto, or torch's accelerator (the default): cuda, cuda:N, xpu, ...")
]
EngineName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="transformers (the default), vllm, sglang, trtllm, llamacpp, or openai for any server with that API.",
    ),
]
Url = Annotated[
    str | None, Option(metavar="URL", help="A running server of that engine. Without it, moecheck starts one.")
]
ServerLog = Annotated[str | None, Option(metavar="FILE", help="The running server's log, which says what ran.")]
ServerArgs = Annotated[
    list[str] | None,
    Option("--server-arg", metavar="ARG", help="A flag for the server, such as '--max-model-len 4096'. Repeatable."),
]
ServerEnv = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A variable for the server. Repeatable.")]
CellName = Annotated[str | None, Option(metavar="NAME", help="Take the target from this cell of the recipe's matrix.")]
Tp = Annotated[int | None, Option(min=1, metavar="N", help="Tensor-parallel ranks.")]
Ep = Annotated[int | None, Option(min=1, metavar="N", help="Expert-parallel ranks.")]
Speculative = Annotated[
    str | None, Option(metavar="DRAFTER", help="Speculative decoding: lookup, mtp, or a draft model's id or folder.")
]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
Inject = Annotated[str | None, Option(metavar="FAULT", help="Break the model on purpose, e.g. double-allreduce.")]
NoDelegate = Annotated[bool, Option("--no-delegate", help="Fail if the backend hands its work to a built-in one.")]
Baseline = Annotated[
    Path | None,
    Option(metavar="DIR", help="The folder of the baseline, a stored run that you trust. Default: under ./baselines."),
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The folder for this run and its reports. Default: a new one under ./runs.")
]
Reference = Annotated[
    Path | None,
    Option(metavar="RUN", help="A run in higher precision. Pass if about as close to it as the baseline is."),
]
Original = Annotated[
    str | None, Option(metavar="MODEL", help="Compare the checkpoint's weights with this model, before quantization.")
]
Requests = Annotated[
    Path | None, Option(metavar="FILE", help="OpenAI-style requests from your logs, to send to the server too.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Print the server's command, and run nothing.")]
Only = Annotated[
    str | None,
    Option(
        metavar="CHECK,...",
        help="Run only these: audit, trace, scan, replay, golden, speculation, serving, or tasks like gsm8k.",
    ),
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Take the first N items of each task.")]
Data = Annotated[list[str] | None, Option(metavar="TASK=PATH", help="A task's data from local files. Repeatable.")]
AllowGarbled = Annotated[
    bool, Option("--allow-garbled", help="Allow garbled replies, as from a tiny or untrained model.")
]
UnsafeCode = Annotated[
    bool, Option("--confirm-run-unsafe-code", help="Let a task marked unsafe_code run what the model writes.")
]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="The longest that one call of the kernel, or its import, may take. Default: 3600."),
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


def recipe_of(context: typer.Context) -> "Recipe":
    """The flags are read by name from the command's parameters."""
    from moecheck.config.loading import is_recipe
    from moecheck.pipeline.planning import recipe_from

    source = context.params.get("recipe")
    if source and context.params.get("server_args") and not is_recipe(source):
        raise UsageError(
            "The recipe does not exist. If that word is the value of a server's flag, "
            "quote the two together: --server-arg '--max-model-len 4096'."
        )
    return recipe_from(source, context.params)


def supervisor_of(context: typer.Context) -> "Supervisor":
    """`context.obj` is `invoke`'s `isolated`."""
    from moecheck.supervision.supervisor import DEFAULT_TIMEOUT, Supervisor

    timeout = context.params.get("timeout")
    if timeout is not None and not timeout > 0:
        raise UsageError("--timeout takes a number of seconds above 0, or inf for no limit.")
    return Supervisor(isolated=context.obj, timeout=timeout or DEFAULT_TIMEOUT)


def numbers(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else sorted({int(part) for part in text.split(",")})
    except ValueError as error:
        raise UsageError(f"{flag} takes numbers such as 3,30, not '{text}'.") from error
