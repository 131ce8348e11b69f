"""What can be seen without installing the package."""

import hashlib
import subprocess
from pathlib import Path

import pytest
from box import host

UNIT = "usr/lib/systemd/system/gptoss.service"


@pytest.fixture(scope="module")
def contents(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contents")
    host("dpkg-deb", "--extract", package, folder)
    return folder


def test_it_is_under_30_megabytes(package):
    assert package.stat().st_size < 30_000_000


def test_lintian_finds_nothing(package):
    subprocess.run(["lintian", "--allow-root", "--fail-on=error,warning", package], check=True)


def test_it_needs_no_python_docker_or_cuda_toolkit(package, architecture):
    depends = host("dpkg-deb", "--field", package, "Depends").split(",")
    # In a cross-built package, dpkg-shlibdeps names the package's own architecture.
    assert {each.split()[0].removesuffix(f":{architecture}") for each in depends} == {
        "ca-certificates",
        "default-dbus-system-bus",
        "libc6",
        "systemd",
    }


def test_the_kernels_for_the_gb10_are_inside(contents):
    assert b".target sm_120f" in (contents / "usr/bin/gptoss").read_bytes()


def test_the_vocabulary_has_the_name_and_the_hash_that_tiktoken_expects(contents):
    file = contents / "usr/share/gptoss/tiktoken/fb374d419588a4632f3f557e76b4b70aebbca790"
    expected = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
    assert hashlib.sha256(file.read_bytes()).hexdigest() == expected
    assert f"TIKTOKEN_RS_CACHE_DIR=/{file.parent.relative_to(contents)}\n" in (contents / UNIT).read_text()


@pytest.mark.parametrize(
    "file",
    [
        "bash-completion/completions/gptoss",
        "zsh/vendor-completions/_gptoss",
        "fish/vendor_completions.d/gptoss.fish",
    ],
)
def test_completions_know_the_commands(contents, file):
    assert "doctor" in (contents / "usr/share" / file).read_text()


def test_the_manual_and_the_licences_are_there(contents):
    assert "doctor" in host("zcat", contents / "usr/share/man/man1/gptoss.1.gz")
    assert "\ntokio v1." in host("zcat", contents / "usr/share/doc/gptoss/crate-licences.gz")
    manual = {page.name for page in (Path(__file__).parents[2] / "docs").rglob("*.md")}
    assert {page.name for page in (contents / "usr/share/doc/gptoss/docs").rglob("*.md")} == manual


def test_the_units_exposure_is_at_most_2(contents):
    print(host("systemd-analyze", "security", "--offline=true", "--threshold=20", contents / UNIT))


def test_the_worker_has_the_daemons_sandbox_and_both_allow_what_nccl_needs(contents):
    daemon, worker = (
        unit.read_text().partition("# Weights that the GPU reads")[2]
        for unit in [contents / UNIT, (contents / UNIT).with_name("gptoss-worker.service")]
    )
    assert daemon == worker
    for allowed in ["LimitMEMLOCK=infinity", "DeviceAllow=char-infiniband_verbs rw", " AF_NETLINK\n"]:
        assert allowed in daemon
