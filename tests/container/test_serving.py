"""The image at work. Its containers share the tests' network, and listen on its port 8000."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from daemons import eventually
from podman import IMAGE

ROOT = Path(__file__).parents[2]
KEY = "sk-the-first-key-of-this-container"
WITH_KEY = f"--env=GPTOSS_SERVER_API_KEY={KEY}"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
OFFLINE = "--env=HF_HUB_OFFLINE=1"
# Measuring the dtypes would take most of the tests' time.
DEMO = ["--env=GPTOSS_MODEL_NAME=demo", "--env=GPTOSS_MODEL_DENSE=int8"]


def client(key=KEY):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url="http://127.0.0.1:8000/v1", api_key=key, http_client=http_client, max_retries=0
    )


def completes(key=KEY):
    reply = client(key).chat.completions.create(
        model="default", messages=MESSAGES, max_completion_tokens=2, extra_body={"ignore_eos": True}
    )
    return reply.usage.completion_tokens == 2


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 8000)) == 0


def tools_of_the_host(*names):
    """The image has no such programs. The host's run in it, since it has the host's glibc."""
    return [f"--volume={shutil.which(name)}:/usr/bin/{name}:ro" for name in names]


@pytest.fixture(scope="module")
def demo_volume(loaded, hub_access, in_outer_network):
    volume = "--volume=gptoss:/var/lib/gptoss"
    pull = loaded.run(volume, *hub_access, IMAGE, "pull", "demo", wrapper=in_outer_network)
    assert pull.returncode == 0, pull.stderr
    return volume


def manuals_command():
    """The first `docker run` of the manual, without the GPU and with the demo."""
    line = re.search(r"^docker run (.*\\\n)*.*", (ROOT / "docs/container.md").read_text(), re.MULTILINE)[0]
    words = shlex.split(line.replace("\\\n", " ").replace("gpt-oss-20b", "demo"))[2:]
    # The tests' network has no GPU and no bridge, and this process may not be allowed to lift the limit.
    for option in ["--gpus", "-p", "--ulimit"]:
        position = words.index(option)
        del words[position : position + 2]
    return words


def test_it_serves_the_demo_only_with_the_key_and_a_new_container_has_its_model_and_responses(
    podman, demo_volume, monkeypatch
):
    monkeypatch.setenv("GPTOSS_SERVER_API_KEY", KEY)
    first = podman.start(OFFLINE, "--env=GPTOSS_MODEL_DENSE=int8", *manuals_command()).ready()
    response = client().responses.create(model="demo", input=QUESTION, temperature=0, max_output_tokens=16)
    assert "Paris" in response.output_text
    with pytest.raises(openai.AuthenticationError, match="send an API key"):
        client().models.list(extra_headers={"Authorization": openai.omit})
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        client(KEY + "x").models.list()
    first.stop()
    assert "packing" in first.log and KEY not in first.log
    podman("rm", "--volumes", first.name)

    # A new secret replaces the old one, and the key keeps what it has stored.
    rotated = "sk-the-second-key-of-this-container"
    second = podman.start(
        OFFLINE, demo_volume, *DEMO, f"--env=GPTOSS_SERVER_API_KEY={rotated}", IMAGE
    ).ready()
    assert client(rotated).responses.retrieve(response.id).output_text == response.output_text
    with pytest.raises(openai.AuthenticationError):
        client().models.list()
    assert "Paris" in second.execute("gptoss", "chat", QUESTION)
    assert "packing" not in second.log


def test_a_stop_lets_a_running_request_end_and_takes_no_new_one(podman, demo_volume):
    container = podman.start(demo_volume, *DEMO, WITH_KEY, IMAGE).ready()
    stream = client().chat.completions.create(
        model="demo",
        messages=MESSAGES,
        max_completion_tokens=600,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    next(stream)
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(container.stop)
        eventually(lambda: not is_listening())
        assert list(stream)[-1].choices[0].finish_reason == "length"
        stopping.result()
    _, after_the_signal = container.log.split("SIGTERM: stopping")
    assert "completion_tokens=600" in after_the_signal


def test_a_stop_also_ends_a_command_that_handles_no_signal(podman):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(300)
        endpoint = f"--env=HF_ENDPOINT=http://127.0.0.1:{silent_hub.getsockname()[1]}"
        container = podman.start(endpoint, IMAGE, "pull", "demo")
        with silent_hub.accept()[0]:
            podman("stop", "--time=60", container.name)
    assert container.state["ExitCode"] == 128 + 15


def test_without_a_key_it_listens_only_on_loopback(podman, tiny):
    refused = podman.run(*tiny, IMAGE)
    assert refused.returncode == 78
    assert "GPTOSS_SERVER_API_KEY_FILE" in refused.stderr and "listening on" not in refused.stderr
    podman.start(*tiny, "--env=GPTOSS_SERVER_LISTEN=127.0.0.1:8000", IMAGE).ready()
    assert completes("none")


def test_the_compose_files_container_reads_its_secret_and_is_healthy_while_it_can_serve(
    podman, tiny, tmp_path
):
    shutil.copy(ROOT / "packaging/container/compose.yaml", tmp_path)
    (tmp_path / "api-key").write_text(f"{KEY}\r\n", encoding="utf-8-sig")
    (tmp_path / "api-key").chmod(0o644)
    command = [os.environ["COMPOSE"], "--project-directory", tmp_path, "config", "--format=json"]
    project = json.loads(subprocess.check_output(command))
    service = project["services"]["gptoss"]
    (secret,) = service["secrets"]
    (volume,) = service["volumes"]
    # Compose needs a Docker engine to run anything, so its reading of the file is put as podman's options.
    container = podman.start(
        *(f"--env={name}={value}" for name, value in service["environment"].items()),
        f"--volume={project['secrets'][secret['source']]['file']}:{secret['target']}:ro",
        f"--volume={volume['source']}:{volume['target']}",
        f"--read-only={service['read_only']}",
        "--read-only-tmpfs=false",
        *(f"--tmpfs={folder}" for folder in service["tmpfs"]),
        *(f"--cap-drop={capability}" for capability in service["cap_drop"]),
        *(f"--security-opt={option.removesuffix(':true')}" for option in service["security_opt"]),
        *tiny,
        service["image"],
    ).ready()
    assert completes()
    assert container.is_healthy()
    assert podman("top", container.name, "huser").split()[1:] == ["65532", "65532"]

    assert "gpt-oss-20b" in container.execute("gptoss", "status")
    container.execute("gptoss", "unload")
    assert not container.is_healthy()
    assert "unloaded" in container.last_health_check["Output"]
    container.execute("gptoss", "load")
    assert container.is_healthy()

    stored = Path(podman("volume", "inspect", "--format={{.Mountpoint}}", volume["source"]))
    assert not [file for file in stored.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_any_user_serves_from_a_read_only_hugging_face_cache(podman, tiny):
    container = podman.start("--user=1234:5678", "--passwd=false", OFFLINE, WITH_KEY, *tiny, IMAGE).ready()
    assert completes()
    assert "/huggingface/hub/models--openai--gpt-oss-20b" in container.log
    assert container.is_healthy()


def test_a_mount_that_the_user_may_not_use_is_named_with_the_user(podman, tmp_path):
    tmp_path.chmod(0o700)
    volume = podman.run(f"--volume={tmp_path}:/var/lib/gptoss", WITH_KEY, IMAGE)
    assert volume.returncode == 78
    assert "/var/lib/gptoss/keys" in volume.stderr and "uid 65532" in volume.stderr
    cache = podman.run(
        f"--volume={tmp_path}:/huggingface:ro", OFFLINE, WITH_KEY, IMAGE, "serve", "--model=gpt-oss-20b"
    )
    assert cache.returncode == 1
    assert "cannot look for gpt-oss-20b in /huggingface/hub" in cache.stderr and "uid 65532" in cache.stderr


def test_the_plan_and_the_floor_keep_within_the_containers_memory(podman, tiny):
    too_small = podman.run("--memory=512m", WITH_KEY, *tiny, IMAGE)
    assert too_small.returncode == 1 and "does not fit" in too_small.stderr, too_small.stderr

    limit = ["--memory=2g", "--shm-size=2g", "--env=GPTOSS_MEMORY_FLOOR=1GiB"]
    container = podman.start(*limit, *tools_of_the_host("fallocate"), WITH_KEY, *tiny, IMAGE).ready()
    # Shared memory counts against the limit, and the kernel cannot drop it.
    container.execute("fallocate", "--length=1200MiB", "/dev/shm/ballast")
    container.wait_for("the model was unloaded because the container had only")
    assert not container.is_healthy()
    container.execute("fallocate", "--punch-hole", "--length=1200MiB", "/dev/shm/ballast")
    container.wait_for("ready: serving", times=2)
    assert completes()


def test_the_default_floor_is_a_fiftieth_of_the_containers_limit(podman, tiny):
    container = podman.start("--memory=2000m", WITH_KEY, *tiny, IMAGE).ready()
    report = podman.attempt("exec", container.name, "gptoss", "doctor").stdout
    assert "is available in the container, and the model is unloaded below 40" in report, report


def test_it_serves_on_a_driver_that_is_mounted_where_nvidias_toolkit_puts_it(podman, tiny):
    driver = f"--volume={os.environ['SIMULATOR']}:/usr/lib/x86_64-linux-gnu/libcuda.so.1:ro"
    # The simulator is slow, so it gets one family of kernels and nothing to tune.
    settings = [
        "MEMORY_RESERVE=0",
        "KERNELS_TUNE_SECONDS=0",
        "KERNELS_EXPERTS=marlin",
        "WEIGHTS_PLACEMENT=copied",
    ]
    variables = ["--env=GPUSIM_GPU=sm_121", *(f"--env=GPTOSS_{setting}" for setting in settings)]
    container = podman.start(driver, *variables, WITH_KEY, *tiny, IMAGE).ready()
    assert completes()
    choices = json.loads(container.execute("gptoss", "status", "--json"))["kernels"]
    chosen = {choice["subject"]: choice["value"] for choice in choices}
    assert {"device.kind": "cuda", "self-test": "passed"}.items() <= chosen.items()
