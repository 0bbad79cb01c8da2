"""Where the model ran: a server's own environment and device kernels, kept apart from moecheck's libraries."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from moecheck.compare.verdict import named
from moecheck.store.ran import Kernel, Ran
from moecheck.store.versions import counted_devices, is_server

if TYPE_CHECKING:
    from moecheck.reports.run_report import RunReport

COMMIT_SHOWN = 10


def origin(report: "RunReport") -> list[tuple[str, str]]:
    """The commit, and the environment of the process that ran the model."""
    ran = report.verdict.ran
    commit = (report.commit or "")[:COMMIT_SHOWN] + (", with uncommitted changes" if report.uncommitted else "")
    found = [("commit", commit)]
    # A server that did not start has told nothing, not even its engine.
    if is_server(ran.engine or report.verdict.requested.get("engine")):
        found += [*server_facts(ran), ("checked by", _listed({"moecheck": report.libraries.get("moecheck")}))]
    else:
        found.append(("libraries", _listed(report.libraries)))
    return [(name, fact) for name, fact in found if fact]


def server_facts(ran: Ran) -> list[tuple[str, str]]:
    server = ran.server
    if server is None:
        return []
    found = [
        ("server's device", counted_devices(server)),
        ("server's driver", server.driver or ""),
        ("server's plugins", _listed(server.plugins)),
        ("server's variables", ", ".join(server.variables)),
        ("server's libraries", _listed(server.libraries)),
    ]
    return [(name, fact) for name, fact in found if fact]


def kernel_title(kernel: Kernel, ran: Ran) -> str:
    """A plugin's class may have the name of the engine's own, so it comes with its distribution."""
    title = kernel.name
    if kernel.distribution and kernel.distribution.lower() != ran.engine:
        title += f" (from {_with_version(kernel.distribution, ran)})"
    title += f" in {named('layer', kernel.layers)}"
    if kernel.from_tokens > 1:
        title += f" from {kernel.from_tokens} tokens"
    return title


def device_kernels(ran: Ran) -> list[tuple[str, tuple[str, ...]]]:
    """Each list of names once, under the titles of the kernels that it was seen in."""
    titles = defaultdict(list)
    for kernel in ran.kernels:
        if kernel.device_kernels:
            titles[tuple(kernel.device_kernels)].append(kernel_title(kernel, ran))
    return [("; ".join(of_kernels), names) for names, of_kernels in titles.items()]


def _with_version(distribution: str, ran: Ran) -> str:
    versions = ran.server.libraries | ran.server.plugins if ran.server else {}
    return f"{distribution} {versions.get(distribution, '')}".strip()


def _listed(versions: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)
