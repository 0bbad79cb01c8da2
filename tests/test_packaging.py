"""An installed copy has all that the checkout has."""

import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from moecheck.config.files import PACKAGE


def test_the_wheel_holds_every_data_file_and_finds_them(tmp_path):
    root = PACKAGE.parent
    (wheel,) = WheelBuilder(str(root)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path)
    for folder, place in ((PACKAGE, ""), (root / "recipes", "recipes"), (root / "baselines", "baselines")):
        files = [path for path in folder.rglob("[!.]*") if path.is_file() and path.suffix != ".pyc"]
        assert files and all((tmp_path / "moecheck" / place / path.relative_to(folder)).is_file() for path in files)
    script = "from moecheck.config.loading import BUILTIN_RECIPES; print(BUILTIN_RECIPES['quick'])"
    found = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert found.stdout.strip() == str(tmp_path / "moecheck/recipes/quick.yaml")
