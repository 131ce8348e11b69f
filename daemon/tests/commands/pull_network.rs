//! A pull over a network that breaks, lies, needs a token or goes through a proxy.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::mock_hub::{CHECKPOINT, Fault, MockHub, SHARD, listen, read_head};
use crate::pull::assert_holds;
use crate::user::User;

/// Where each fetch of the shard started, in a pull that ends well.
#[track_caller]
fn offsets_despite(faults: &[Fault]) -> Vec<usize> {
    let hub = MockHub::with_faults(faults);
    let user = User::of_hub(&hub.url).with("HF_HUB_DOWNLOAD_TIMEOUT", "2");
    user.run("pull acme/tune").succeeds(&[]);
    assert_holds(&user.model("acme--tune"), &CHECKPOINT);
    hub.offsets(SHARD)
}

#[test]
fn a_download_that_breaks_stalls_or_is_turned_away_resumes() {
    let faults = [Fault::Cut(100), Fault::Stall(200), Fault::Status(503), Fault::Status(429)];
    assert_eq!(offsets_despite(&faults), [0, 100, 300, 300, 300]);
}

#[test]
fn a_spent_quota_is_waited_out_for_as_long_as_the_hub_says() {
    let hub = MockHub::with_faults(&[Fault::Status(429)]);
    User::of_hub(&hub.url).run("pull acme/tune").succeeds(&["trying again in 0ns"]);
}

#[test]
fn a_download_that_keeps_advancing_is_never_given_up() {
    assert_eq!(offsets_despite(&[Fault::Cut(1); 11]), Vec::from_iter(0..12));
}

#[test]
fn a_server_that_mishandles_a_range_still_gives_the_right_file() {
    assert_eq!(offsets_despite(&[Fault::Cut(100), Fault::IgnoreRange]), [0, 100]);
    assert_eq!(offsets_despite(&[Fault::Cut(100), Fault::WrongRange]), [0, 100, 0]);
}

#[test]
fn a_wrong_hash_is_fetched_once_more_and_then_refused() {
    assert_eq!(offsets_despite(&[Fault::Corrupt]), [0, 0]);
    let hub = MockHub::with_faults(&[Fault::Corrupt; 2]);
    let user = User::of_hub(&hub.url);
    user.run("pull acme/tune").fails(&[SHARD, "wrong hash again"]);
    assert!(!user.model("acme--tune").exists());
}

#[test]
fn a_server_that_stays_down_ends_the_pull_with_what_to_check() {
    let hub = MockHub::with_faults(&[Fault::Status(503); 20]);
    User::of_hub(&hub.url).run("pull acme/tune").fails(&["503", "then pull again"]);
    let hangs_up = listen(|_| Ok(()));
    User::of_hub(&format!("http://{hangs_up}")).run("pull demo").fails(&[
        "cannot reach",
        &hangs_up,
        "HF_ENDPOINT",
    ]);
}

#[test]
fn a_login_page_in_place_of_the_hub_is_named() {
    let portal = listen(|mut stream| {
        read_head(&mut stream);
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>")
    });
    User::of_hub(&format!("http://{portal}")).run("pull demo").fails(&["login page"]);
}

#[test]
fn an_expired_saved_token_is_named_and_the_pull_goes_on_without_it() {
    let hub = MockHub::new();
    let logged_in = || {
        let user = User::of_hub(&hub.url);
        std::fs::create_dir_all(user.path(".cache/huggingface")).unwrap();
        std::fs::write(user.path(".cache/huggingface/token"), "hf_expired").unwrap();
        user
    };
    logged_in().run("pull acme/tune").succeeds(&["huggingface/token, so the pull goes on without it"]);
    logged_in().with("HF_TOKEN", "hf_given").run("pull acme/tune").fails(&["the token in HF_TOKEN is valid"]);
    hub.state().token = Some("hf_secret".into());
    logged_in().run("pull acme/tune").fails(&["401", "huggingface/token is valid"]);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let hub = MockHub::new();
    hub.state().token = Some("hf_secret".into());
    User::of_hub(&hub.url).run("pull acme/tune").fails(&["401", "needs a token in HF_TOKEN"]);
    User::of_hub(&hub.url).with("HF_TOKEN", "hf_old").run("pull acme/tune").fails(&["HF_TOKEN is valid"]);

    let opted_out = User::of_hub(&hub.url).with("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    opted_out.with("HF_TOKEN", "hf_secret").run("pull acme/tune").fails(&["401"]);

    let logged_in = User::of_hub(&hub.url);
    std::fs::create_dir_all(logged_in.path(".cache/huggingface")).unwrap();
    std::fs::write(logged_in.path(".cache/huggingface/token"), "hf_secret\n").unwrap();
    for user in [User::of_hub(&hub.url).with("HF_TOKEN", "hf_secret"), logged_in] {
        hub.state().requests.clear();
        let ended = user.run("pull acme/tune --set log.level=trace").succeeds(&[]);
        assert!(!ended.output.contains("hf_secret") && hub.offsets("").len() == 3);
        assert!(hub.state().requests.iter().all(|request| request.token.is_some() != request.is_to_storage));
    }
}

#[test]
fn every_request_goes_through_the_proxy_unless_no_proxy_says_otherwise() {
    let hub = MockHub::new();
    let forwarded = Arc::new(Mutex::new(0));
    let count = forwarded.clone();
    // For plain HTTP, a client sends its proxy the request itself, with the whole URL in the first line.
    let proxy = listen(move |mut client| {
        let mut head = read_head(&mut client);
        let (port, rest) = head[0].strip_prefix("GET http://127.0.0.1:").unwrap().split_once('/').unwrap();
        let mut server = TcpStream::connect(format!("127.0.0.1:{port}"))?;
        *count.lock().unwrap() += 1;
        head[0] = format!("GET /{rest}");
        write!(server, "{}\r\n\r\n", head.join("\r\n"))?;
        io::copy(&mut server, &mut client)?;
        client.shutdown(Shutdown::Write)
    });
    let user = || User::of_hub(&hub.url).with("http_proxy", &format!("http://{proxy}"));
    user().run("pull acme/tune").succeeds(&[]);
    let requests = hub.state().requests.len();
    assert_eq!(*forwarded.lock().unwrap(), requests);
    user().with("NO_PROXY", "example.test, 127.0.0.1").run("pull acme/tune").succeeds(&[]);
    assert_eq!(*forwarded.lock().unwrap(), requests);
}

#[test]
fn every_https_request_is_tunnelled_through_the_proxy_unless_no_proxy_says_otherwise() {
    let hub = hub_with_tls();
    let tunnels = Arc::new(Mutex::new(0));
    let count = tunnels.clone();
    let proxy = listen(move |mut client| {
        let head = read_head(&mut client);
        let port =
            head[0].strip_prefix("CONNECT 127.0.0.1:").and_then(|rest| rest.split(' ').next()).unwrap();
        let mut server = TcpStream::connect(format!("127.0.0.1:{port}"))?;
        *count.lock().unwrap() += 1;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut from_client = client.try_clone()?;
        let mut to_server = server.try_clone()?;
        std::thread::spawn(move || io::copy(&mut from_client, &mut to_server));
        io::copy(&mut server, &mut client)?;
        client.shutdown(Shutdown::Write)
    });
    let user = || {
        let user = User::of_hub(&hub.url).with("SSL_CERT_FILE", "trusted.pem");
        std::fs::write(user.path("trusted.pem"), HUB_CERTIFICATE).unwrap();
        user.with("https_proxy", &format!("http://{proxy}"))
    };
    user().run("pull acme/tune").succeeds(&[]);
    let requests = hub.state().requests.len();
    assert_eq!(*tunnels.lock().unwrap(), requests);
    user().with("NO_PROXY", "example.test, 127.0.0.1").run("pull acme/tune").succeeds(&[]);
    assert_eq!(*tunnels.lock().unwrap(), requests);
}

/// Both are self-signed for 127.0.0.1 until 2120, by the Ed25519 keys whose 32 bytes are all 1 and all 2.
const HUB_CERTIFICATE: &str = include_str!("seed-1.pem");
const OTHER_CERTIFICATE: &str = include_str!("seed-2.pem");

fn hub_with_tls() -> MockHub {
    let pkcs8_header = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    let key = PrivateKeyDer::Pkcs8([&pkcs8_header[..], &[1; 32]].concat().into());
    let chain = vec![CertificateDer::from_pem_slice(HUB_CERTIFICATE.as_bytes()).unwrap()];
    let tls =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let tls =
        tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth().with_single_cert(chain, key);
    MockHub::start(Some(Arc::new(tls.unwrap())))
}

#[test]
fn a_certificate_is_trusted_only_if_the_system_trusts_it() {
    let hub = hub_with_tls();
    let user = User::of_hub(&hub.url).with("SSL_CERT_FILE", "trusted.pem");

    std::fs::write(user.path("trusted.pem"), OTHER_CERTIFICATE).unwrap();
    user.run("pull acme/tune").fails(&["cannot trust", "SSL_CERT_FILE"]);
    assert!(hub.state().requests.is_empty());
    std::fs::write(user.path("trusted.pem"), HUB_CERTIFICATE).unwrap();
    user.run("pull acme/tune").succeeds(&[]);
}

#[test]
fn a_variable_that_forbids_or_garbles_the_download_is_named() {
    let hub = MockHub::new();
    for (name, value) in [
        ("HF_HUB_OFFLINE", "True"),
        ("HF_ENDPOINT", "not a url"),
        ("HF_TOKEN", "hf_a\nb"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "-1"),
        ("ALL_PROXY", &hub.url.replace("http", "socks5")),
    ] {
        User::of_hub(&hub.url).with(name, value).run("pull acme/tune").fails(&[name]);
    }
    assert!(hub.state().requests.is_empty());
}
