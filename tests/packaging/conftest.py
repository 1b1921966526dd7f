import pytest

from tests.packaging.commands import PIP_COMMAND, PIP_OPTIONS, ROOT, install_package, run_command


@pytest.fixture(scope="session")
def wheel_site(tmp_path_factory):
    """A directory in which a wheel of the checkout is installed."""
    directory = tmp_path_factory.mktemp("wheel")
    run_command(*PIP_COMMAND, "wheel", *PIP_OPTIONS, "--wheel-dir", directory, ROOT)
    [wheel] = directory.glob("*.whl")
    return install_package(wheel, directory / "site")
