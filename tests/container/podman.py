"""Runs containers under podman, in a store of the tests' own."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from daemons import eventually

IMAGE = "localhost/gptoss:latest"
# Only a hung container takes this long.
PATIENCE_SECONDS = 600

Word = str | Path
Ended = subprocess.CompletedProcess[str]


class Podman:
    def __init__(self, folder: Path) -> None:
        # These choices work without systemd, and inside another container.
        self.command: list[Word] = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs"]
        self.command += ["--events-backend=none", "--storage-driver=vfs"]
        self.command += ["--root", folder / "store", "--runroot", folder / "run", "--tmpdir", folder / "tmp"]
        self.run_options = ["--pull=never", "--network=host", "--log-driver=k8s-file"]
        # Podman's default limits may be above those that this process is allowed.
        self.run_options += ["--ulimit=nofile=4096", "--ulimit=nproc=4096"]

    def attempt(self, *words: Word, wrapper: Sequence[Word] = ()) -> Ended:
        command = [*wrapper, *self.command, *words]
        return subprocess.run(command, check=False, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def __call__(self, *words: Word) -> str:
        ended = self.attempt(*words)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout.strip()

    def run(self, *words: Word, wrapper: Sequence[Word] = ()) -> Ended:
        """Runs a container to its end. `words` hold the image's name."""
        return self.attempt("run", "--rm", *self.run_options, *words, wrapper=wrapper)

    def start(self, *words: Word) -> "Container":
        return Container(self, self("run", "--detach", *self.run_options, *words))


class Container:
    def __init__(self, podman: Podman, name: str) -> None:
        self.podman = podman
        self.name = name

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self.podman("inspect", self.name))[0]["State"]
        return state

    @property
    def log(self) -> str:
        return self.podman.attempt("logs", self.name).stderr

    def wait_for(self, words: str, times: int = 1) -> "Container":
        def has_logged() -> bool:
            was_running = self.state["Running"]
            log = self.log
            assert was_running or log.count(words) >= times, log
            return log.count(words) >= times

        eventually(has_logged)
        return self

    def ready(self) -> "Container":
        return self.wait_for("ready: serving")

    def execute(self, *words: Word) -> str:
        return self.podman("exec", self.name, *words)

    def is_healthy(self) -> bool:
        """Runs the image's own health check, as the engine's timer would."""
        self.podman.attempt("healthcheck", "run", self.name)
        return bool(self.last_health_check["ExitCode"] == 0)

    @property
    def last_health_check(self) -> dict[str, Any]:
        check: dict[str, Any] = self.state["Health"]["Log"][-1]
        return check

    def stop(self) -> None:
        self.podman("stop", f"--time={PATIENCE_SECONDS}", self.name)
        assert self.state["ExitCode"] == 0, self.log
