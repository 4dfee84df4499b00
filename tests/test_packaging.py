import shutil
import zipfile

from conftest import ROOT


def test_the_wheel_holds_every_module_and_template(user):
    shutil.copytree(ROOT / "reprokit", "source/reprokit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    done = user.python("-c", build, cwd="source")
    assert done.returncode == 0, done.stderr
    (wheel,) = user.folder.glob("torch_reprokit-*.whl")
    files = {path for path in (ROOT / "reprokit").rglob("*") if path.suffix in (".py", ".j2", ".json", ".md")}
    assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())
