from moecheck.cli import options as o
from moecheck.cli.exits import libraries_to_stderr, print_json


def backends(as_json: o.Json = False) -> int:
    """List what can run on this machine, and why the rest cannot."""
    with libraries_to_stderr():
        from moecheck.engines.local.availability import backend_obstacles

        obstacles = backend_obstacles()
    if as_json:
        print_json({"backends": [{"name": name, "runs": not why, "reason": why} for name, why in obstacles.items()]})
    else:
        for name, why in obstacles.items():
            print(f"{name:<12} {f'cannot run: {why}' if why else 'runs'}")
    return 0
