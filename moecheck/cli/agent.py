import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from moecheck.errors import AgentError, UsageError

SECONDS_TO_ANSWER = 120
NEEDS = """The agent is in {folder}. Start the server as this user, with:

    PYTHONPATH={quoted}

Add MOECHECK_TAP=1 to have it traced too. If you set {allow_list}, add moecheck_agent to it.

With several nodes, run moecheck on the first. Each other node needs:
- a copy of that folder, with mode 0700, that belongs to the server's user. `rsync -a` keeps the mode;
- the same variables. Under Ray, set them before `ray start`.
It needs no moecheck, and no further port."""


def agent(
    engine: Annotated[str | None, Option(metavar="NAME", help="vllm or sglang.")] = None,
    url: Annotated[str | None, Option("--url", metavar="URL", help="That the server will have.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Another place for it, as for a further node.")] = None,
    test: Annotated[Path | None, Option(metavar="DIR", help="Test the agent that listens in this folder.")] = None,
) -> int:
    """Write the agent's folder, for a server that you start yourself."""
    if test and not (engine or url or out):
        return _test(test)
    if test or engine not in ("vllm", "sglang") or bool(url) == bool(out):
        raise UsageError("Give --engine vllm or sglang, and either --url or --out. Or give --test alone.")
    from moecheck.agent_client.folder import PLUGINS, AgentFolder, lasting_folder
    from moecheck.config.target import Target

    folder = out.absolute() if out else lasting_folder(str(Target(url=url).url))[0]
    try:
        if out:
            _make_private(out)
        AgentFolder(folder, PLUGINS[engine]).install()
    except (AgentError, OSError) as error:
        raise UsageError(f"Cannot write the agent: {error}.") from error
    print(NEEDS.format(folder=folder, quoted=shlex.quote(str(folder)), allow_list=PLUGINS[engine].allow_list))
    return 0


def _make_private(folder: Path) -> None:
    from moecheck.agent_client.folder import NAME

    if not folder.exists() or (folder / NAME).is_dir():
        return
    if any(folder.iterdir()):
        raise UsageError(f"{folder} has other files, which the server would import too. Give --out a new folder.")
    folder.chmod(0o700)


def _test(folder: Path) -> int:
    from moecheck.agent_client.conformance import test_agent
    from moecheck.agent_client.transport import Ranks
    from moecheck.reports.text import inert

    def connect() -> Ranks:
        ranks = Ranks(sorted(folder.glob("*.sock")), SECONDS_TO_ANSWER)
        if not ranks.all:
            raise UsageError(f"No agent listens in {folder}. Start its server, and send that one request.")
        return ranks

    is_kept = True
    for rule, problem in test_agent(connect):
        print(f"FAIL  {rule}: {inert(problem)}." if problem else f"ok    {rule}.")
        is_kept &= problem is None
    return 0 if is_kept else 1
