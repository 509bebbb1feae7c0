"""Installs the project as a user would, offline, in environments outside the checkout.

Each borrows this environment's dependencies through a .pth file, but not its workbench.
"""

import os
import shutil
import site
import subprocess
import sys
import urllib.error
import venv
from pathlib import Path

import pytest
from jupyter_driver import serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COURSE = ("notebooks", "data", "docs")
PIP = ["-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def contents(root):
    files = (path for folder in COURSE for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("workbench", *COURSE):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(".*", "__pyc*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def install(home, *what):
    """The folder of commands of a new environment."""
    venv.create(home / "env", symlinks=True)
    packages = next((home / "env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    commands = home / "env" / "bin"
    run(commands / "python", *PIP, "install", "--ignore-installed", *OFFLINE, *what, cwd=home)
    return commands


def assert_whole(commands, repository, home, place):
    """The package loads silently from `place`, and gives out the whole course."""
    code = "import workbench; print(workbench.__file__)"
    imported = run(commands / "python", "-c", code, cwd=home)
    assert Path(imported.stdout.strip()).is_relative_to(place) and imported.stderr == ""
    run(commands / "workbench", "lab", "copy", "--copy-only", cwd=home)
    assert contents(home / "copy") == contents(repository)


def test_from_a_wheel(repository, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=repository)
    commands = install(tmp_path, *tmp_path.glob("*.whl"))
    assert_whole(commands, repository, tmp_path, tmp_path / "env")

    demo = run(commands / "workbench", "demo", "--rounds", "2", cwd=tmp_path)
    assert "test_accuracy" in demo.stdout and (tmp_path / "workbench-demo.png").is_file()

    pages = str(Path(sys.prefix) / "share/jupyter/lab")  # Borrowed, like JupyterLab itself.
    with serving(tmp_path, [commands / "workbench"], JUPYTERLAB_DIR=pages) as server:
        listed = [entry["name"] for entry in server.ask("api/contents/notebooks")["content"]]
        assert "04-optimizers.ipynb" in listed and len(server.token) >= 32
        with pytest.raises(urllib.error.HTTPError, match="403"):
            server._replace(token="wrong").ask("api/contents/notebooks")


def test_from_a_git_url(repository, tmp_path):
    commands = install(tmp_path, f"git+{repository.as_uri()}")
    assert_whole(commands, repository, tmp_path, tmp_path / "env")


def test_as_an_editable_checkout(repository, tmp_path):
    commands = install(tmp_path, "--editable", repository)
    assert_whole(commands, repository, tmp_path, repository)
