//! What the daemon has for containers: a key from the settings, a socket instead of a bus, and `gptoss health`.
//! `tests/container` tests the image itself.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::finding::write_checkpoint;
use crate::lan::{CERTIFICATES, SERVE, TLS, completion, connect, exchange, serve, write_key};
use crate::user::User;

const FIRST: &str = "sk-the-first-secret-of-this-server";
const SECOND: &str = "sk-the-second-secret-of-this-server";
const KEYS: &str = ".config/gptoss/keys";

fn admits(address: &str, key: &str) -> bool {
    let answer = exchange(connect(address), &completion(key, r#"{"prompt": "a", "max_tokens": 1}"#));
    answer.starts_with("HTTP/1.0 200")
}

fn with_key_file(contents: &[u8]) -> User {
    let user = User::new().with("GPTOSS_SERVER_API_KEY_FILE", "secret");
    fs::write(user.path("secret"), contents).unwrap();
    user
}

#[test]
fn the_given_key_follows_its_file_and_keeps_its_id_and_the_other_keys() {
    let user = with_key_file(b"");
    let added = user.run("key add ann").succeeds(&[]).output;
    let other = added.lines().last().unwrap();
    let mut files = Vec::new();
    for (given, replaced) in [(FIRST, SECOND), (SECOND, FIRST), (FIRST, SECOND)] {
        fs::write(user.path("secret"), format!("\u{feff}{given}\r\n")).unwrap();
        let (_server, address) = serve(&user, "");
        assert!(admits(&address, given) && admits(&address, other) && !admits(&address, replaced));
        assert!(user.run("key show default").output.ends_with(&format!("\n{given}\n")));
        files.push(fs::read_to_string(user.path(KEYS)).unwrap());
    }
    let first_id = gptoss::keys::hash(FIRST.as_bytes());
    assert!(files.iter().all(|file| file.contains(&first_id)));
    assert!(!fs::read_to_string(user.path(&format!("{KEYS}.secret"))).unwrap().contains("-secret-"));
    for action in ["add", "rotate", "revoke"] {
        user.run(&format!("key {action} default")).fails(&["comes from server.api_key_file"]);
    }
}

#[test]
fn a_given_key_that_cannot_work_stops_the_start_and_is_never_shown() {
    let given = |key| User::new().with("GPTOSS_SERVER_API_KEY", key);
    let unquoted = User::new();
    fs::create_dir_all(unquoted.path(".config/gptoss")).unwrap();
    fs::write(unquoted.path(".config/gptoss/gptoss.toml"), format!("[server]\napi_key = {FIRST}")).unwrap();
    for (user, words) in [
        (given("sk-secret-short"), "24 to 512"),
        (given("[\"sk-secret-in-a-list\"]"), "the secret as one word"),
        (given(FIRST).with("GPTOSS_SERVER_REQUIRE_KEY", "false"), "lets in anyone"),
        (given(FIRST).with("GPTOSS_SERVER_API_KEY_FILE", "secret"), "both set"),
        (User::new().with("GPTOSS_SERVER_API_KEY_FILE", "absent"), "absent cannot be read"),
        (with_key_file(b"\n"), "the key and nothing else"),
        (with_key_file(format!("{FIRST}\n{SECOND}\n").as_bytes()), "the key and nothing else"),
        (unquoted, "double quotes"),
    ] {
        let output = user.run("serve --listen 0").with_code(78, &[words]).output;
        assert!(!output.contains("-secret-") && !user.path(KEYS).exists(), "{output}");
    }
}

#[test]
fn commands_reach_a_daemon_on_its_socket_even_after_one_was_killed_there() {
    let user = User::new().with("GPTOSS_SERVICE_SOCKET_FOLDER", "~");
    write_checkpoint(&user.path("tiny"));
    let start = |flags: &str, words| {
        let mut server = user.start(format!("{SERVE} {flags}").trim());
        server.after(words);
        server
    };
    drop(start("", "taking commands on"));
    user.run("status").fails(&["found no running gptoss", "docker exec"]);

    let _server = start("", "Try it");
    let mode = fs::metadata(user.path("gptoss-default.socket")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    drop(start("", "give this daemon a service.name of its own"));
    let _other = start("--set service.name=other", "Try it");

    // Only the daemon knows its port, which the system chose.
    user.run("health").succeeds(&["ready"]);
    user.run("unload").succeeds(&["unloaded"]);
    user.run("health").fails(&["unloaded"]);
    user.run("health --daemon other").succeeds(&["ready"]);
}

#[test]
fn health_needs_no_bus_no_key_and_no_trust_in_the_certificate() {
    let user = User::new().with("GPTOSS_SERVER_API_KEY", FIRST);
    write_key(&user, 1);
    fs::write(user.path("cert.pem"), CERTIFICATES[0]).unwrap();
    let (_server, address) = serve(&user, TLS);
    user.run(&format!("health --set server.listen={address} {TLS}")).succeeds(&["ready"]);
    user.run(&format!("health --set server.listen={address}")).fails(&["use https://"]);
}
