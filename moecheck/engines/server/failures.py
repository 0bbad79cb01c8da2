"""Why a server failed, from its log. The cause is seldom the last line."""

import re

CAUSE = re.compile(
    r"Value error, .+|\b\w{0,80}(?:Error|Exception): .+|(?<=\d E ).+|\berror: .+|Segfault .+|Segmentation fault.*"
    r"|GGML_ASSERT.+|error while handling argument.+"
)
NO_CAUSE = re.compile(r"(?<!=)\b(?:WARNING|INFO|DEBUG|raise|except)\b|\[[WI]\]|validation error|Warning: ")
# vLLM prints the traceback of an optional import, and goes on.
FAILED_OPTIONAL_IMPORT = re.compile(r"was found but failed to import\nTraceback.*\n(?:  .*\n)*.*")
REFUSED_ARGUMENT = re.compile(
    r"(?<=error: )(?:argument -\S+: |unrecognized arguments: |ambiguous option: |invalid argument: -).+"
    r"|(?<=Error: )(?:No such option|Invalid value for ).+"
    r"|Unknown (?:moe_backend=|quantization method: ).+"
    r"|moe_config\.backend\n +Input should be .+"
    # A device that is missing may be the machine's fault.
    r"|error while handling argument \"[\w-]+\": (?!invalid device).+"
)
MAX_CAUSES, MAX_LENGTH = 2, 600


def causes(log: str) -> list[str]:
    """The first errors: later ones only pass the news on from process to process."""
    lines = FAILED_OPTIONAL_IMPORT.sub("", log).splitlines()
    matches = (CAUSE.search(line) for line in lines if not NO_CAUSE.search(line))
    return list(dict.fromkeys(match[0].strip()[:MAX_LENGTH] for match in matches if match))[:MAX_CAUSES]


def refused_argument(log: str) -> str | None:
    """The server's complaint about its command line, which is the caller's mistake and not the machine's."""
    match = REFUSED_ARGUMENT.search(log)
    return " ".join(match[0].split())[:MAX_LENGTH] if match else None


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:MAX_LENGTH]
