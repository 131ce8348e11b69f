"""The image, and what is mounted into its containers. `tests/container/run` sets the variables."""

import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest
from podman import IMAGE, Podman

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def in_outer_network():
    return ["nsenter", f"--net={os.environ['OUTER_NETWORK']}"]


@pytest.fixture(scope="session")
def make_image(in_outer_network):
    """Gives a package's archive for Docker, and its OCI layout."""

    def make(package):
        command = [*in_outer_network, ROOT / "packaging/image", package]
        return [Path(line) for line in subprocess.check_output(command, text=True).splitlines()]

    return make


@pytest.fixture(scope="session")
def archives(make_image):
    return make_image(os.environ["PACKAGE"])


@pytest.fixture(scope="session")
def loaded(archives):
    # Podman refuses a folder for its sockets whose path is as long as pytest's.
    with tempfile.TemporaryDirectory() as folder:
        podman = Podman(Path(folder))
        assert IMAGE in podman("load", "--input", archives[0])
        yield podman


@pytest.fixture
def podman(loaded):
    yield loaded
    loaded("rm", "--all", "--force", "--volumes", "--time=0")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """A Hugging Face cache, in which a tiny checkpoint stands in for gpt-oss-20b."""
    home = tmp_path_factory.mktemp("huggingface")
    repository = home / "hub/models--openai--gpt-oss-20b"
    subprocess.run([os.environ["STAND_IN"], "basic", repository / "blobs"], check=True)
    commit = "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    subprocess.run(["chmod", "-R", "a+rX", home], check=True)
    return home


@pytest.fixture(scope="session")
def tiny(cache):
    """The options of a container that soon serves the checkpoint in `cache`."""
    variables = [
        "MODEL_NAME=gpt-oss-20b",
        "MODEL_DENSE=int8",
        "MODEL_KNOWN_ANSWERS=false",
        "CACHE_TOKENS=4096",
    ]
    return [f"--volume={cache}:/huggingface:ro", *(f"--env=GPTOSS_{variable}" for variable in variables)]


@pytest.fixture(scope="session")
def hub_access(tmp_path_factory):
    """The options with which a container reaches the hub as this machine does, perhaps through a mirror."""
    bundle = tmp_path_factory.mktemp("authorities") / "bundle.crt"
    shutil.copyfile(ssl.get_default_verify_paths().cafile, bundle)
    bundle.chmod(0o644)
    passed_on = [f"--env={name}" for name in ["HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT"] if name in os.environ]
    return [f"--volume={bundle}:/etc/ssl/certs/ca-certificates.crt:ro", *passed_on]
