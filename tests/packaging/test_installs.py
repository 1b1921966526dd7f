"""anvil installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.packaging.commands import ROOT, install_package, run_command

pytestmark = pytest.mark.xdist_group("wheel")


@pytest.fixture
def git_site(tmp_path, repo):
    """A directory in which anvil is installed from a git URL."""
    for name in ("anvil", "domains", "fixtures", "notebooks"):
        shutil.copytree(ROOT / name, repo.root / name, ignore=shutil.ignore_patterns("__pycache__"))
    repo.commit({name: (ROOT / name).read_bytes() for name in ("pyproject.toml", "README.md", "LICENSE")})
    return install_package(f"git+{repo.root.as_uri()}", tmp_path / "site")


@pytest.mark.parametrize("site_fixture", ["wheel_site", "git_site"])
def test_installed_package_reviews_and_reports(site_fixture, request, repo):
    site = request.getfixturevalue(site_fixture)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"anvil", "bin"}

    environment = os.environ | {"PYTHONPATH": str(site)}
    code = "from anvil.filesystem import get_bundled_directory; print(get_bundled_directory('domains'))"
    assert run_command(sys.executable, "-c", code, env=environment).strip() == str(site / "anvil/domains")
    repo.commit({"a.py": "<<<<<<< HEAD\n"})
    review = run_command(
        site / "bin/anvil", "review", "HEAD", "--repo", repo, "--format", "json", env=environment
    )
    assert json.loads(review)["findings"][0]["rule"] == "conflict-markers"
    run_command(site / "bin/anvil", "report", "review", "--out", "out", env=environment)
    assert "<svg" in Path("out/review.html").read_text()
