//! `gptoss key`, TLS, the limits' settings and the line that each request leaves in the log.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;

use base64::Engine;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::finding::write_checkpoint;
use crate::user::{BINARY, Running, User};

const KEYS: &str = ".config/gptoss/keys";
pub const SERVE: &str =
    "serve --model tiny --listen 127.0.0.1:0 --set kernels.threads=1 --set model.context=512";
pub const TLS: &str = "--set tls.certificate=cert.pem --set tls.key=key.pem";
const HEALTH: &str = "GET /health HTTP/1.0\r\n\r\n";

/// Gives the address too.
pub fn serve(user: &User, flags: &str) -> (Running, String) {
    write_checkpoint(&user.path("tiny"));
    ready(user.start(format!("{SERVE} {flags}").trim()))
}

fn ready(mut server: Running) -> (Running, String) {
    let address = server.after("listening on ").split_once("://").unwrap().1.to_owned();
    server.after("ready: ");
    (server, address)
}

pub fn exchange(mut stream: impl Read + Write, request: &str) -> String {
    let mut answer = String::new();
    stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut answer)).unwrap();
    answer
}

pub fn connect(address: &str) -> TcpStream {
    TcpStream::connect(address).unwrap()
}

pub fn completion(key: &str, body: &str) -> String {
    let headers = format!("Authorization: Bearer {key}\r\nContent-Length: {}", body.len());
    format!("POST /v1/completions?key={key} HTTP/1.0\r\n{headers}\r\n\r\n{body}")
}

fn add(user: &User, name: &str) -> String {
    user.run(&format!("key add {name}")).succeeds(&["sk-"]).output.trim().to_owned()
}

fn shell(user: &User, script: &str) -> Running {
    user.spawn(Command::new("/bin/sh").args(["-c", script, BINARY]))
}

#[test]
fn keys_are_added_shown_and_revoked_and_only_their_owner_can_read_them() {
    let user = User::new();
    user.run("key").succeeds(&["no keys", "gptoss key add"]);
    let ann = add(&user, "ann");
    let bob = shell(&user, "umask 077; \"$0\" key add bob").wait().succeeds(&[]).output;
    assert!(ann.len() == 51 && ann != bob.trim());
    assert_eq!(user.run("key show --all").output, format!("ann  {ann}\nbob  {bob}"));
    assert_eq!(user.run("key show bob").output, bob);

    let mode = |file: &str| fs::metadata(user.path(file)).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(KEYS), mode(&format!("{KEYS}.secret"))], [0o644, 0o600]);
    assert!(!fs::read_to_string(user.path(KEYS)).unwrap().contains(&ann[3..]));

    user.run("key revoke ann").succeeds(&["Revoked ann."]);
    assert!(!fs::read_to_string(user.path(&format!("{KEYS}.secret"))).unwrap().contains(&ann));
    user.run("key revoke bob").succeeds(&["every request is refused"]);
}

#[test]
fn a_mistake_with_a_key_names_its_cure_and_changes_nothing() {
    let user = User::new();
    let key = add(&user, "laptop");
    user.run("key add laptop").fails(&["already", "revoke it"]);
    user.run("key add a=b").fails(&["cannot name a key"]);
    user.run("key revoke lapto").fails(&["did you mean laptop?"]);
    user.run("key show phone").fails(&["no key named"]);
    shell(&user, "echo short | \"$0\" key add phone --stdin").wait().fails(&["24 to 512"]);
    shell(&user, "\"$0\" key show laptop | \"$0\" key add phone --stdin")
        .wait()
        .fails(&["already, as laptop"]);
    assert_eq!(user.run("key").output, format!("laptop  {key}\n"));

    fs::write(user.path(&format!("{KEYS}.secret")), format!("version = 1\n[keys]\nlaptop = \"{key}"))
        .unwrap();
    assert!(!user.run("key add phone").fails(&["keys.secret:3 is damaged"]).output.contains(&key));
}

#[test]
fn init_makes_one_key_once_beside_the_settings_file_and_does_not_print_it() {
    let user = User::new();
    fs::write(user.path("own.toml"), "").unwrap();
    let key = |action| user.run(&format!("key --config own.toml {action}")).succeeds(&[]).output;
    assert!(!key("init").contains("sk-") && user.path("keys").exists());
    let first = key("show default");
    key("init");
    assert_eq!(key("show default").split_once("sk-").unwrap().1, first.split_once("sk-").unwrap().1);
    key("revoke default");
    key("init");
    assert!(key("show").contains("no keys"));
}

#[test]
fn keys_that_are_added_at_once_are_all_kept() {
    let user = User::new();
    let adding: Vec<_> = (0..8).map(|name| user.start(&format!("key add {name}"))).collect();
    let line = |(name, adding): (usize, Running)| format!("{name}  {}", adding.wait().succeeds(&[]).output);
    let expected: String = adding.into_iter().enumerate().map(line).collect();
    assert_eq!(user.run("key show --all").output, expected);
}

#[test]
fn a_server_that_needs_a_key_and_has_none_does_not_start() {
    for flags in ["--listen 0.0.0.0:0", "--listen 0 --set server.require_key=true"] {
        let ended = User::new().run(&format!("serve {flags}"));
        ended.with_code(78, &["gptoss key add", "server.require_key = false"]);
    }
}

#[test]
fn each_request_leaves_one_line_with_its_keys_name_and_never_a_key_or_a_prompt() {
    let user = User::new();
    let key = add(&user, "ann");
    // The daemon has no use for it.
    fs::write(user.path(&format!("{KEYS}.secret")), "damaged").unwrap();
    let (mut server, address) = serve(&user, "");
    let mut line_of = |request: &str, read: bool| {
        if read {
            exchange(connect(&address), request);
        } else {
            let mut connection = connect(&address);
            connection.write_all(request.as_bytes()).and_then(|()| connection.read(&mut [0])).unwrap();
        }
        let line = server.after(" request method=");
        assert!(!line.contains(&key) && !line.contains("private"), "{line}");
        let fields = line.split(' ').filter_map(|field| field.split_once('='));
        fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect::<BTreeMap<_, _>>()
    };
    let values = |line: &BTreeMap<String, String>, names: &str| {
        names.split(' ').map(|name| line.get(name).map_or("-", String::as_str)).collect::<Vec<_>>().join(" ")
    };
    let counted = "path status address key prompt_tokens cached_tokens completion_tokens finish";
    for (stream, cached) in [(false, 0), (true, 6)] {
        exchange(connect(&address), HEALTH);
        let body =
            format!(r#"{{"prompt": "private", "max_tokens": 40, "ignore_eos": true, "stream": {stream}}}"#);
        let line = line_of(&completion(&key, &body), true);
        assert_eq!(values(&line, counted), format!("/v1/completions 200 127.0.0.1 ann 7 {cached} 40 length"));
        let [wait, total, speed] =
            ["wait_ms", "total_ms", "tokens_per_second"].map(|name| line[name].parse::<f64>().unwrap());
        assert!(wait <= total && speed > 0.0, "{line:?}");
    }
    let refused = "status error key prompt_tokens";
    assert_eq!(values(&line_of(&completion("private", "{}"), true), refused), "401 invalid_api_key - -");
    assert_eq!(values(&line_of(&completion(&key, "private"), true), refused), "400 invalid_json ann -");
    let long = r#"{"prompt": "a", "n": 128, "max_tokens": 500, "ignore_eos": true, "stream": true}"#;
    assert_eq!(values(&line_of(&completion(&key, long), false), "status finish"), "200 cancelled");
}

/// Self-signed for 127.0.0.1, by the Ed25519 keys whose 32 bytes are all 1 and all 2.
pub const CERTIFICATES: [&str; 2] = [include_str!("seed-1.pem"), include_str!("seed-2.pem")];

pub fn write_key(user: &User, byte: u8) {
    let key =
        [&b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20"[..], &[byte; 32]].concat();
    let key = base64::prelude::BASE64_STANDARD.encode(key);
    let label = "PRIVATE KEY-----";
    fs::write(user.path("key.pem"), format!("-----BEGIN {label}\n{key}\n-----END {label}\n")).unwrap();
}

#[track_caller]
fn assert_streams_under(certificate: &str, address: &str) {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()).unwrap();
    let client =
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let client = client.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let client = rustls::ClientConnection::new(
        Arc::new(client.with_no_client_auth()),
        "127.0.0.1".try_into().unwrap(),
    );
    let request = completion("none", r#"{"prompt": "a", "max_tokens": 3, "stream": true}"#);
    let answer = exchange(rustls::StreamOwned::new(client.unwrap(), connect(address)), &request);
    assert!(answer.starts_with("HTTP/1.0 200") && answer.ends_with("data: [DONE]\n\n"), "{answer}");
}

#[test]
fn with_a_certificate_the_port_speaks_only_tls_and_a_renewal_needs_no_restart() {
    let user = User::new();
    write_key(&user, 1);
    fs::write(user.path("cert.pem"), CERTIFICATES[0]).unwrap();
    let (mut server, address) = serve(&user, TLS);
    assert!(server.after("  curl ").starts_with("https://"));
    let _never_shakes_hands = connect(&address);
    let plain = exchange(connect(&address), HEALTH);
    assert!(plain.starts_with("HTTP/1.1 400") && plain.contains("use https://"), "{plain}");
    assert_streams_under(CERTIFICATES[0], &address);

    fs::write(user.path("cert.pem"), CERTIFICATES[1]).unwrap();
    assert_streams_under(CERTIFICATES[0], &address);
    server.after("keeping the old certificate");
    write_key(&user, 2);
    assert_streams_under(CERTIFICATES[1], &address);
}

#[test]
fn a_certificate_origin_or_host_that_cannot_work_stops_the_start() {
    let user = User::new();
    write_checkpoint(&user.path("tiny"));
    write_key(&user, 2);
    fs::write(user.path("cert.pem"), CERTIFICATES[0]).unwrap();
    for (flags, words) in [
        (TLS, "must be the key of the first certificate"),
        ("--set tls.key=key.pem", "set both"),
        (&TLS.replace("=key.pem", "=cert.pem"), "give a private key"),
        (&TLS.replace("=cert.pem", "=key.pem"), "give a certificate"),
        (&TLS.replace("=cert.pem", "=absent.pem"), "cannot read absent.pem"),
        ("--set server.origins=app.test", "https://"),
        ("--set server.origins=https://app.test/chat", "without a path"),
        ("--set server.hosts=http://spark.lan", "host names"),
    ] {
        user.run(&format!("{SERVE} {flags}")).with_code(78, &[words]);
    }
}

#[test]
fn each_limit_and_list_is_a_setting() {
    let user = User::new();
    let lists = "--set server.hosts=Spark.LAN --set server.origins=HTTPS://App.test:443/";
    let (_server, address) =
        serve(&user, &format!("--set limits.body_size=1KiB --set limits.request_seconds=2 {lists}"));
    let ask = |request: &str| exchange(connect(&address), request);
    assert!(ask(&completion("a", &" ".repeat(1025))).contains("limit of 1024 bytes"));
    assert!(ask("GET /").contains("within 2 s"));
    let answer = ask("GET /v1/models HTTP/1.0\r\nHost: spark.lan\r\nOrigin: https://app.test\r\n\r\n");
    assert!(
        answer.starts_with("HTTP/1.0 200") && answer.contains("allow-origin: https://app.test\r\n"),
        "{answer}"
    );

    let (_server, address) = serve(&User::new(), "--set limits.connections=1");
    let _open = connect(&address);
    assert!(exchange(connect(&address), &completion("a", "{}")).contains("too_many_connections"));
}

#[test]
fn a_server_that_runs_out_of_descriptors_says_so_and_recovers() {
    let user = User::new();
    write_checkpoint(&user.path("tiny"));
    let (mut server, address) = ready(shell(&user, &format!("ulimit -n 64; exec \"$0\" {SERVE}")));
    let crowd: Vec<_> = (0..80).map(|_| connect(&address)).collect();
    assert!(server.after("cannot take a connection: ").contains("limit on open files"));
    drop(crowd);
    assert!(exchange(connect(&address), HEALTH).starts_with("HTTP/1.0 200"));
}
