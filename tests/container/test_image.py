"""What the image holds, for both architectures."""

import hashlib
import json
import os
import re
import ssl
import subprocess
import tarfile

import pytest

# The OCI layout is compressed, as a registry would send the image.
MAX_DOWNLOAD_BYTES = 40 << 20


def output(*command):
    return subprocess.check_output(command, text=True)


def unpack(archive, root):
    """Unpacks the image's one layer into `root`, and gives its configuration."""
    with tarfile.open(archive) as files:
        (manifest,) = json.load(files.extractfile("manifest.json"))
        (layer,) = manifest["Layers"]
        subprocess.run(["tar", "--extract", "-C", root], input=files.extractfile(layer).read(), check=True)
        return json.load(files.extractfile(manifest["Config"]))


def assert_has_every_library(root):
    """The driver and NCCL are mounted later, so the libraries that they link are named here."""
    needed = {"libdl.so.2", "libpthread.so.0", "librt.so.1", "libstdc++.so.6", "libibverbs.so.1"}
    for file in root.glob("usr/**/*"):
        if file.is_file() and not file.is_symlink() and file.read_bytes().startswith(b"\x7fELF"):
            needed.update(re.findall(r"\(NEEDED\).*\[(.*)\]", output("readelf", "--dynamic", file)))
    assert "libc.so.6" in needed
    assert needed <= {file.name for file in root.glob("usr/lib/*-linux-gnu/*")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def configuration(archives, root):
    return unpack(archives[0], root)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    output("dpkg-deb", "--raw-extract", os.environ["PACKAGE"], folder)
    return folder


def test_it_is_small_and_holds_the_packages_own_binary(archives, configuration, root, package):
    assert archives[1].stat().st_size < MAX_DOWNLOAD_BYTES
    assert configuration["architecture"] == "amd64"
    assert sorted(file.name for file in (root / "usr/bin").iterdir()) == ["gptoss", "tini"]
    digests = {hashlib.sha256((top / "usr/bin/gptoss").read_bytes()).digest() for top in [root, package]}
    assert len(digests) == 1


def test_it_has_what_the_toolkit_the_driver_and_a_pull_read(configuration, root):
    variables = dict(entry.split("=", 1) for entry in configuration["config"]["Env"])
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert "compute" in variables["NVIDIA_DRIVER_CAPABILITIES"].split(",")
    assert (root / "etc/debian_version").is_file() and (root / "etc/ld.so.conf").is_file()
    assert_has_every_library(root)
    authorities = ssl.create_default_context(cafile=root / "etc/ssl/certs/ca-certificates.crt")
    assert len(authorities.get_ca_certs()) > 100


def test_each_package_in_it_has_its_licence(configuration, root):
    names = [file.name for file in (root / "var/lib/dpkg/status.d").iterdir()]
    assert "libc6" in names
    assert [
        name for name in [*names, "gptoss"] if not (root / "usr/share/doc" / name / "copyright").is_file()
    ] == []
    assert (root / "usr/share/doc/gptoss/crate-licences.gz").is_file()


def test_the_oci_layout_holds_the_same_image(archives, configuration):
    with tarfile.open(archives[1]) as files:

        def blob(descriptor):
            return json.load(files.extractfile("blobs/" + descriptor["digest"].replace(":", "/")))

        (descriptor,) = json.load(files.extractfile("index.json"))["manifests"]
        assert descriptor["mediaType"] == "application/vnd.oci.image.manifest.v1+json"
        in_layout = blob(blob(descriptor)["config"])
    assert in_layout["rootfs"] == configuration["rootfs"]
    for field in ["Entrypoint", "Env", "User"]:
        assert in_layout["config"][field] == configuration["config"][field]


def test_the_arm64_image_starts_its_packages_program(make_image, package, tmp_path):
    """Compiling gptoss for arm64 takes too long, so a program that links the same libraries takes its place."""
    folder = tmp_path / "package"
    output("cp", "-a", package, folder)
    source = tmp_path / "main.c"
    source.write_text('#include <stdio.h>\nint main(void) { puts("started"); }\n')
    output(
        "aarch64-linux-gnu-gcc",
        source,
        "-Wl,--no-as-needed",
        "-lm",
        "-lgcc_s",
        "-o",
        folder / "usr/bin/gptoss",
    )
    control = folder / "DEBIAN/control"
    # The version keeps this image from replacing a real one in target/image.
    fields = re.sub("Version: .*", "Version: 0-test", control.read_text())
    control.write_text(fields.replace("Architecture: amd64", "Architecture: arm64"))
    output("dpkg-deb", "--build", "-Znone", folder, tmp_path / "arm64.deb")

    archives = make_image(tmp_path / "arm64.deb")
    root = tmp_path / "root"
    root.mkdir()
    configuration = unpack(archives[0], root)
    for archive in archives:
        archive.unlink()
    assert configuration["architecture"] == "arm64"
    assert_has_every_library(root)
    assert output("qemu-aarch64", "-L", root, root / "usr/bin/gptoss") == "started\n"
    assert output("qemu-aarch64", "-L", root, root / "usr/bin/tini", "--version").startswith("tini version")
