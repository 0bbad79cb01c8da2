from moecheck.cli import options as o
from moecheck.cli.exits import print_json
from moecheck.cli.streams import libraries_to_stderr


def backends(as_json: o.Json = False) -> int:
    """List what can run on this machine, and why the rest cannot."""
    with libraries_to_stderr():
        from moecheck.engines.transformers.availability import survey_backends

        survey = survey_backends()
    if as_json:
        print_json({"backends": survey})
        return 0
    for entry in survey:
        runs = f"runs, with --quant {' or '.join(entry['quant'])}" if entry["quant"] else "runs"
        print(f"{entry['name']:<15} {runs if entry['runs'] else 'cannot run: ' + entry['reason']}")
    return 0
