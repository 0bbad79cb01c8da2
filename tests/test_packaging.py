"""An installed copy has all that the checkout has."""

import tomllib

from moecheck.config.files import PACKAGE


def test_every_data_file_goes_into_the_wheel():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8"))
    patterns = project["tool"]["setuptools"]["package-data"]["moecheck"]
    packaged = {path for pattern in patterns for path in PACKAGE.glob(pattern)}
    data = {path for path in PACKAGE.rglob("[!.]*") if path.is_file() and path.suffix not in (".py", ".pyc")}
    assert data and data <= packaged
