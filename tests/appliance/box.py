"""A Debian with systemd as PID 1, in a container or under qemu, that is driven over its console."""

import base64
import json
import queue
import shlex
import subprocess
import tarfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Only a fault ever waits this long.
PATIENCE = 600
QUIET = ["systemd.getty_auto=0", "systemd.show_status=0"]
# The ends of a link that exists only in the tests' own network namespaces.
OUTSIDE, INSIDE = "192.0.2.1", "192.0.2.2"
# For each architecture, qemu and its console.
MACHINES = {
    "amd64": ("qemu-system-x86_64 -cpu max", "ttyS0"),
    "arm64": ("qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on", "ttyAMA0"),
}


@dataclass
class Outcome:
    status: int
    output: str
    errors: str


def host(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.3)


class Box:
    def start(self, command: list[str]) -> None:
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()
        self.expect("@ready")

    def listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self.lines.put(line.decode(errors="replace").strip())
        self.lines.put(None)

    def expect(self, mark: str) -> str:
        while (line := self.lines.get(timeout=PATIENCE)) is not None:
            if mark in line:
                return line.partition(mark)[2]
            print("console:", line)
        raise AssertionError(f"the machine ended, with status {self.process.wait()}")

    def send(self, script: str) -> None:
        assert self.process.stdin
        print(time.strftime("%X #"), script)
        self.process.stdin.write(base64.b64encode(script.encode()) + b"\n")
        self.process.stdin.flush()

    def attempt(self, script: str, user: str | None = None) -> Outcome:
        self.send(f"runuser -u {user} -- bash -ec {shlex.quote(script)}" if user else script)
        status, *streams = self.expect("@done,").split(",")
        output, errors = (base64.b64decode(stream).decode(errors="replace").strip() for stream in streams)
        print(*filter(None, [output, errors]), sep="\n")
        return Outcome(int(status), output, errors)

    def run(self, script: str, user: str | None = None) -> str:
        outcome = self.attempt(script, user)
        assert outcome.status == 0, f"{script}: {outcome}"
        return outcome.output

    def write(self, path: str, text: str) -> None:
        self.run(f"mkdir -p {Path(path).parent}; printf '%s\\n' {shlex.quote(text)} >{path}")

    def override(self, name: str, settings: str, unit: str = "gptoss") -> None:
        """Gives a service a drop-in."""
        self.write(f"/etc/systemd/system/{unit}.service.d/{name}.conf", f"[Service]\n{settings}")
        self.run("systemctl daemon-reload")

    def unit(self, name: str) -> str:
        """A property of the service."""
        return self.run(f"systemctl show gptoss --value --property={name}")

    def journal(self, options: str = "") -> str:
        return self.run(f"journalctl --sync; journalctl --unit=gptoss --output=cat {options}")

    def state(self) -> str:
        """The daemon's own, or nothing while it is not on the bus."""
        ask = "busctl get-property org.gptoss.Server1 /org/gptoss/Server1 org.gptoss.Server1 State"
        return self.attempt(ask).output.removeprefix("s ").strip('"')

    def curl(self, path: str, body: object) -> Any:
        """A request from the machine itself."""
        key = '-H "Authorization: Bearer $(gptoss key show default)"'
        return json.loads(
            self.run(
                f"curl -sS --fail-with-body {key} --json {shlex.quote(json.dumps(body))} localhost:8000{path}"
            )
        )


class Container(Box):
    """Its files are `layers`, the topmost first, with its own changes in `folder/changes`."""

    def __init__(self, folder: Path, layers: list[Path], shared: Path) -> None:
        self.root, self.changes, self.shared = folder / "root", folder / "changes", shared
        for part in self.root, self.changes, folder / "work":
            part.mkdir(mode=0o755)
        options = f"lowerdir={':'.join(map(str, layers))},upperdir={self.changes},workdir={folder / 'work'}"
        host("mount", "-t", "overlay", "-o", options, "overlay", self.root)
        self.boot()

    def boot(self) -> None:
        self.start(
            [
                str(Path(__file__).with_name("nspawn")),
                f"--directory={self.root}",
                f"--bind-ro={self.shared}:/srv",
            ]
            + ["--machine=box", "--network-veth", "--boot", *QUIET]
        )
        host("ip", "address", "add", f"{OUTSIDE}/24", "dev", "ve-box")
        host("ip", "link", "set", "ve-box", "up")
        self.run(f"ip address add {INSIDE}/24 dev host0; ip link set host0 up")
        self.attempt("systemctl is-system-running --wait")

    def halt(self, how: str) -> int:
        # The kernel would remove it some time after the container ends, perhaps too late for the next one.
        host("ip", "link", "delete", "ve-box")
        self.send(f"systemctl {how}")
        return self.process.wait(PATIENCE)

    def reboot(self) -> None:
        assert self.halt("reboot") == 133, "that status is how systemd-nspawn asks to be started again"
        self.boot()

    def close(self) -> None:
        self.halt("poweroff")
        host("umount", self.root)


class Guest(Box):
    """Has a kernel of its own, and no network. Its changes to the disk are lost."""

    def __init__(self, folder: Path, architecture: str, system: Path, shared: Path) -> None:
        with tarfile.open(folder / "shared", "w") as archive:
            archive.add(shared, ".")
        qemu, console = MACHINES[architecture]
        kernel = f"root=/dev/nvme0n1 rw rootwait console={console} loglevel=1 panic=-1 mitigations=off"
        self.start(
            [*f"{qemu} -accel tcg -m 4G -nodefaults -display none -serial stdio -no-reboot".split()]
            + [
                "-kernel",
                f"{system}/kernel",
                "-append",
                " ".join([kernel, *QUIET]),
                "-device",
                "nvme,serial=1",
            ]
            + ["-drive", f"id=root,if=none,format=raw,snapshot=on,file={system / 'disk'}"]
            + ["-drive", f"id=shared,if=none,format=raw,file={folder / 'shared'}"]
            + ["-device", "nvme-ns,drive=root", "-device", "nvme-ns,drive=shared"]
        )
        self.run("tar -x -f /dev/nvme0n2 -C /srv")
        self.attempt("systemctl is-system-running --wait")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
