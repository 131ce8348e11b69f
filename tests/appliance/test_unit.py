"""The service among systemd's own commands."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from box import wait_until
from test_owner import SETTINGS, ask, effort

# With nothing to time or compare and no known answers to score, every start launches the same kernels.
SIMULATED = (
    "Environment=LD_LIBRARY_PATH=/srv/simulator GPTOSS_MEMORY_RESERVE=0"
    " GPTOSS_KERNELS_TUNE_SECONDS=0 GPTOSS_WEIGHTS_PLACEMENT=copied GPTOSS_MODEL_KNOWN_ANSWERS=false"
    " GPTOSS_MODEL_DENSE=int8"
)


def wait_for_the_watchdog(box):
    wait_until(lambda: box.unit("NRestarts") != "0" and box.state() == "ready", "the service is back")
    assert "Failed with result 'watchdog'" in box.journal()


def test_the_units_are_valid_and_the_sandbox_holds(box):
    units = "gptoss.service gptoss-worker.service"
    assert box.attempt(f"systemd-analyze verify --man=no {units} gptoss.socket").errors == ""
    box.run(f"for unit in {units}; do systemd-analyze security --threshold=20 $unit || exit; done")
    process = box.unit("MainPID")
    assert box.run(f"cat /proc/{process}/oom_score_adj") == "1000"
    inside = f"nsenter --mount --target {process}"
    assert box.run(f"{inside} ls /home") == ""
    assert "Read-only" in box.attempt(f"{inside} touch {SETTINGS}").errors


def test_a_reload_applies_good_settings_and_refuses_bad_ones(box, connect):
    process = box.unit("MainPID")
    box.run(f"sed -i 's/^#effort.*/effort = \"low\"/' {SETTINGS}; systemctl reload gptoss")
    assert effort(box) == 's "low"'
    box.run(f"sed -i 's/^effort.*/effort = \"hgih\"/' {SETTINGS}")
    assert box.attempt("systemctl reload gptoss").status != 0
    assert "did you mean high" in box.journal()
    assert (effort(box), box.unit("MainPID"), box.unit("ActiveState")) == ('s "low"', process, "active")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (f"echo 'nonsense = 1' >>{SETTINGS}", "nonsense"),
        ("rm /etc/gptoss/keys", "needs an API key"),
        ("sed -i s/num_hidden_layers/layers/ /var/lib/gptoss/models/*/config.json", "num_hidden_layers"),
    ],
)
def test_what_no_restart_mends_is_not_restarted(box, damage, cause):
    box.run(damage)
    assert box.attempt("systemctl restart gptoss").status != 0
    assert (box.unit("SubState"), box.unit("NRestarts")) == ("failed", "0")
    assert cause in box.journal()


def assert_a_stop_lets_a_request_finish(box, connect, tokens):
    stream = connect(box).completions.create(
        model="default", prompt="Hi", max_tokens=tokens, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, stream)
        box.run("systemctl stop gptoss")
    assert rest.result()[-1].choices[0].finish_reason == "length"
    assert box.unit("Result") == "success"


def test_stopping_lets_a_running_request_finish(box, connect):
    assert_a_stop_lets_a_request_finish(box, connect, 2000)


def test_the_socket_starts_the_service_and_the_first_request_is_answered(box, connect):
    box.run("systemctl disable --now gptoss.service; systemctl enable --now gptoss.socket")
    box.reboot()
    assert box.unit("ActiveState") == "inactive"
    assert "gptoss.socket has it" in box.run("sudo gptoss doctor", "owner")
    assert ask(connect(box)).model == "gpt-oss-120b"


def test_it_serves_without_a_bus_and_says_so(box, connect):
    box.override("bus", "InaccessiblePaths=/run/dbus")
    box.run("systemctl restart gptoss")
    ask(connect(box))
    assert "serving without D-Bus" in box.journal()


def test_the_watchdog_replaces_a_frozen_daemon(box, connect):
    box.override("watchdog", "WatchdogSec=5\nRestartSec=0")
    box.run("systemctl restart gptoss; systemctl kill --signal=STOP gptoss")
    wait_for_the_watchdog(box)
    ask(connect(box))


def test_a_daemon_whose_gpu_hangs_or_faults_in_a_load_is_replaced(box, connect):
    request = {"model": "default", "prompt": "Hi", "max_tokens": 1}
    box.override("gpu", f"{SIMULATED} GPUSIM_LOG=/var/cache/gptoss/launches")
    box.run("systemctl restart gptoss")
    at_start = int(box.run("""grep -c '"event": "launch"' /var/cache/gptoss/launches"""))
    box.override("gpu", f"{SIMULATED} GPUSIM_HANG=*:{at_start + 1}\nWatchdogSec=10\nRestartSec=0")
    box.run("systemctl restart gptoss")
    box.override("gpu", "WatchdogSec=10\nRestartSec=0")
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(connect(box).completions.create, **request)
        wait_for_the_watchdog(box)
    assert isinstance(hung.exception(), openai.APIConnectionError)
    assert connect(box).completions.create(**request).usage.completion_tokens == 1

    box.override("gpu", f"{SIMULATED} GPUSIM_FAIL=*:{at_start + 1}\nRestartSec=0")
    box.run("systemctl restart gptoss")
    process = box.unit("MainPID")
    box.attempt("gptoss unload; gptoss load")
    wait_until(lambda: box.unit("MainPID") != process and box.state() == "ready", "there is a new process")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in box.journal()


def test_a_leader_waits_for_its_worker_and_a_stop_lets_their_request_finish(box, connect):
    assert box.run("systemctl show gptoss-worker --value --property=UnitFileState") == "disabled"
    assert len(box.run("sudo gptoss worker secret", "owner")) > 48
    assert box.attempt("cat /var/lib/gptoss/worker.secret", "visitor").status != 0
    simulated = (
        f"{SIMULATED} GPTOSS_KERNELS_EXPERTS=marlin GPTOSS_CACHE_TOKENS=4096 GPTOSS_PARALLEL_TIMEOUT=55"
    )
    box.override("gpu", f"{simulated} GPTOSS_PARALLEL_WORKERS=localhost:8100 GPTOSS_SERVICE_DRAIN=10min")
    box.override("gpu", f"{simulated} NCCL_HOSTID=worker", "gptoss-worker")
    box.run("systemctl restart gptoss")
    assert box.state() == "waiting-for-rank"

    box.run("systemctl enable --now gptoss-worker")
    wait_until(lambda: box.state() == "ready", "the group has formed")
    assert "rank 1 on localhost:8100" in box.run("gptoss status")
    assert_a_stop_lets_a_request_finish(box, connect, 60)

    assert "this machine is a worker" in box.attempt("gptoss status").errors
    assert "this machine is a worker" in box.attempt("gptoss doctor").output
