"""Fixtures of the appliance's tests. `tests/appliance/run` sets the variables and the namespaces."""

import os
import re
import shutil
from pathlib import Path

import mock_hub
import pytest
from box import INSIDE, OUTSIDE, Container, Guest, host
from openai import OpenAI

PACKAGE, SYSTEM = Path(os.environ["PACKAGE"]), Path(os.environ["SYSTEM"])
ARCHITECTURE = host("dpkg-deb", "--field", PACKAGE, "Architecture").strip()
collect_ignore = (
    ["test_arm64.py"] if ARCHITECTURE == "amd64" else ["test_gpu.py", "test_owner.py", "test_unit.py"]
)


@pytest.fixture(scope="session")
def package():
    return PACKAGE


@pytest.fixture(scope="session")
def architecture():
    return ARCHITECTURE


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """What every machine has in /srv. Tiny checkpoints stand in for the published ones."""
    folder = tmp_path_factory.mktemp("shared")
    shutil.copy(PACKAGE, folder)
    host(os.environ["STAND_IN"], "basic", folder / "gpt-oss-120b")
    host(os.environ["STAND_IN"], "odd", folder / "gpt-oss-20b")
    if ARCHITECTURE == "amd64":
        (folder / "simulator").mkdir()
        shutil.copy(os.environ["SIMULATOR"], folder / "simulator/libcuda.so.1")
        (folder / "simulator/libnccl.so.2").symlink_to("libcuda.so.1")
    host("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture(scope="session")
def hub(shared):
    server = mock_hub.start({name: shared / name for name in ["gpt-oss-20b", "gpt-oss-120b"]})
    yield f"http://{OUTSIDE}:{server.server_port}"
    server.shutdown()


@pytest.fixture(scope="session")
def readme_commands():
    """The three that the README begins with."""
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    install, pull, start = re.findall(r"^sudo [^#\n]*[^#\s]", readme, re.MULTILINE)[:3]
    return f"cd /srv; yes | {install.replace('arm64', ARCHITECTURE)}", pull, start


def prepare(box, hub):
    """Adds an owner who may use sudo, and a user who may not."""
    box.run("useradd --create-home owner; useradd --create-home visitor")
    box.write("/etc/sudoers.d/owner", "owner ALL=(ALL) NOPASSWD: ALL\nDefaults env_file=/etc/environment")
    box.write("/etc/environment", f"HF_ENDPOINT={hub}")


@pytest.fixture
def bare(tmp_path, shared, hub):
    """A container without the package."""
    box = Container(tmp_path, [SYSTEM / "root"], shared)
    prepare(box, hub)
    yield box
    box.journal()
    box.close()


@pytest.fixture(scope="session")
def installed_layer(tmp_path_factory, shared, hub, readme_commands):
    box = Container(tmp_path_factory.mktemp("installed"), [SYSTEM / "root"], shared)
    try:
        prepare(box, hub)
        for command in [*readme_commands, "sudo gptoss pull gpt-oss-20b"]:
            box.run(command, "owner")
    finally:
        box.close()
    shutil.rmtree(box.changes / "var/log/journal", ignore_errors=True)
    return box.changes


@pytest.fixture
def box(tmp_path, shared, installed_layer):
    """A container that has booted with the package and both models, and serves gpt-oss-120b."""
    box = Container(tmp_path, [installed_layer, SYSTEM / "root"], shared)
    yield box
    box.journal()
    box.close()


@pytest.fixture(scope="module")
def guest(tmp_path_factory, shared):
    """A qemu guest without the package."""
    guest = Guest(tmp_path_factory.mktemp("guest"), ARCHITECTURE, SYSTEM, shared)
    yield guest
    guest.close()


@pytest.fixture(scope="session")
def connect():
    """Makes a client outside the container's network namespace. It never retries, so every loss shows."""

    def connect(box, key=None):
        key = key or box.run("sudo gptoss key show default", "owner")
        return OpenAI(base_url=f"http://{INSIDE}:8000/v1", api_key=key, max_retries=0)

    return connect
