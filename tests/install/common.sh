# shellcheck shell=bash
# Shared by the test scripts. Source it from bash.

tools="${XDG_CACHE_HOME:-$HOME/.cache}/gptoss-tools"
mkdir -p "$tools"

# The exit status of a script that lacks a tool and cannot get it. `tests/run` may skip such a step.
UNAVAILABLE=77

unavailable() {
    echo "$*" >&2
    exit "$UNAVAILABLE"
}

# Waits for others who install NAME, and keeps them out until this script ends.
lock() {
    exec 9>"$tools/$1.lock"
    flock 9
}

# own_apt ARCHITECTURE FOLDER: sets `apt` to the options for an apt of any architecture, which keeps its lists in
# FOLDER and needs no root, and brings those lists up to date.
own_apt() {
    apt=(-qq -o APT::Architecture="$1" -o APT::Architectures="$1" -o Dir::State="$2" -o Dir::Cache="$2"
        -o Dir::State::Status=/dev/null -o APT::Sandbox::User="$(id -un)")
    mkdir -p "$2/lists"
    apt-get "${apt[@]}" update
}

has_avx512() {
    grep -qw avx512_vnni /proc/cpuinfo
}

# build_all FILE: builds every program and test, and lists them in FILE for `built_binary`.
build_all() {
    # `cargo build` would choose other features than `cargo test`, and so compile much of it again.
    cargo test --locked --workspace --no-run --message-format json-render-diagnostics --quiet >"$1"
}

# built_binary test|program NAME FILE: prints the path of a binary, from cargo's JSON messages in FILE.
built_binary() {
    python3 - "$@" <<'PYTHON'
import json, sys
kind, name, file = sys.argv[1:]
built = [each for each in map(json.loads, open(file)) if each.get("executable") and each["target"]["name"] == name]
(found,) = [each["executable"] for each in built if each["profile"]["test"] == (kind == "test")]
print(found)
PYTHON
}
