"""The package is complete when it is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sklearn_caat
from tests.support.paths import ROOT


def run_process(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def source(tmp_path):
    """Copy what a build reads, so that building leaves nothing in the checkout."""
    directory = tmp_path / "source"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "sklearn_caat", directory / "sklearn_caat", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    return directory


def build_wheel(source):
    run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def create_git_repository(source):
    settings = ["user.name=Test", "user.email=test@example.org", "commit.gpgsign=false"]
    git = ["git", *(part for setting in settings for part in ("-c", setting))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run_process(*git, *step, cwd=source, env=environment)
    return f"git+{source.as_uri()}"


def list_package_files(root):
    paths = (root / "sklearn_caat").rglob("*")
    return {path.relative_to(root) for path in paths if path.suffix in (".py", ".typed")}


@pytest.mark.parametrize("make_requirement", [build_wheel, create_git_repository])
def test_installed_package_is_complete_and_runs(make_requirement, source, tmp_path):
    target = tmp_path / "installed"
    expected = list_package_files(source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        target,
        make_requirement(source),
    )
    assert Path("sklearn_caat/py.typed") in expected
    assert list_package_files(target) == expected

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    module_path = run_process(
        sys.executable, "-c", "import sklearn_caat as s; print(s.__file__)", **outside
    )
    assert Path(module_path.strip()).is_relative_to(target)
    version = run_process(target / "bin" / "sklearn-caat", "--version", **outside).split()[-1]
    assert (target / f"sklearn_caat-{version}.dist-info").is_dir()


def test_citation_and_changelog_have_the_current_version():
    assert f"\nversion: {sklearn_caat.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"\n## {sklearn_caat.__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8")
