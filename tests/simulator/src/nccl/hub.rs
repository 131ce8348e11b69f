//! The thread behind a unique id. It admits the ranks, then compares their calls and combines their parts.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;

use super::call::Call;
use super::id::{PROCESS_TOKEN, UniqueId};
use super::wire::{Join, Message};

struct Member {
    join: Join,
    socket: Arc<TcpStream>,
}

pub fn start(address: IpAddr) -> io::Result<UniqueId> {
    let listener = TcpListener::bind((address, 0))?;
    let id = UniqueId::new(listener.local_addr()?);
    thread::Builder::new().name("gpusim-nccl-hub".into()).spawn(move || run(listener))?;
    Ok(id)
}

fn run(listener: TcpListener) {
    let mut members = Vec::new();
    if let Err(cause) = admit(&listener, &mut members) {
        let refusal = Message::Refusal(cause);
        tell(&members, &refusal);
        while let Some(latecomer) = accept(&listener) {
            tell([&latecomer], &refusal);
        }
        return;
    }
    drop(listener);
    tell(&members, &Message::Welcome(members.iter().map(|member| member.join.seat.clone()).collect()));
    if let Err(cause) = serve(&members) {
        tell(&members, &Message::Refusal(cause));
    }
    for member in &members {
        // A connection that cannot be shut down has closed already.
        let _ = member.socket.shutdown(Shutdown::Write);
    }
}

/// Tells the hub's own process last: it may exit as soon as it has heard, and that ends the hub.
fn tell<'a>(members: impl IntoIterator<Item = &'a Member>, message: &Message) {
    let mut members: Vec<_> = members.into_iter().collect();
    members.sort_by_key(|member| member.join.owns_hub);
    for member in members {
        // The thread that reads from a closed connection reports it.
        let _ = message.send(&member.socket);
    }
}

/// The next rank that comes with this process's id.
fn accept(listener: &TcpListener) -> Option<Member> {
    loop {
        let (socket, _) = listener.accept().ok()?;
        if let Some(Message::Join(join)) = Message::receive(&socket)
            && join.token == *PROCESS_TOKEN
            && socket.set_nodelay(true).is_ok()
        {
            return Some(Member { join, socket: Arc::new(socket) });
        }
    }
}

/// Fills `members` in the order of their ranks, or says why they cannot form a communicator.
fn admit(listener: &TcpListener, members: &mut Vec<Member>) -> Result<(), String> {
    while members.first().is_none_or(|first| members.len() < first.join.ranks) {
        let member = accept(listener).ok_or("the hub cannot accept connections")?;
        let Join { rank, ranks, .. } = member.join;
        let is_taken = members.iter().any(|other| other.join.rank == rank);
        members.push(member);
        let first = &members[0].join;
        if ranks != first.ranks {
            return Err(format!(
                "rank {} expects {} ranks, but rank {rank} expects {ranks}",
                first.rank, first.ranks
            ));
        }
        if is_taken {
            return Err(format!("rank {rank} has joined twice"));
        }
    }
    members.sort_by_key(|member| member.join.rank);
    for (rank, member) in members.iter().enumerate() {
        let seat = &member.join.seat;
        if let Some(other) = members[..rank].iter().position(|other| other.join.seat == *seat) {
            return Err(format!(
                "duplicate GPU: ranks {other} and {rank} are both on device {} of host {}",
                seat.device, seat.host
            ));
        }
    }
    Ok(())
}

/// Each member's rank with each of its messages, and with `None` when its connection closes.
fn listen(members: &[Member]) -> mpsc::Receiver<(usize, Option<Message>)> {
    let (sender, receiver) = mpsc::channel();
    for (rank, member) in members.iter().enumerate() {
        let sender = sender.clone();
        let socket = Arc::clone(&member.socket);
        // The thread reads on after the hub has ended. Closing a socket with unread data would reset the
        // connection, and the rank could miss the hub's last message.
        thread::spawn(move || {
            while let Some(message) = Message::receive(&socket) {
                let _ = sender.send((rank, Some(message)));
            }
            let _ = sender.send((rank, None));
        });
    }
    receiver
}

/// Completes collectives until a rank leaves, or until two disagree, which is the error.
fn serve(members: &[Member]) -> Result<(), String> {
    let messages = listen(members);
    let mut number = 1;
    let mut first: Option<(usize, Call)> = None;
    let mut parts = BTreeMap::new();
    while let Ok((rank, Some(Message::Part(call, part)))) = messages.recv() {
        let (first_rank, first_call) = *first.get_or_insert((rank, call));
        if call != first_call {
            return Err(format!(
                "the ranks disagree on collective {number}: rank {first_rank} calls {first_call}, \
                 but rank {rank} calls {call}"
            ));
        }
        if parts.is_empty() {
            tell(members.iter().filter(|member| member.join.rank != rank), &Message::Entered(number));
        }
        parts.insert(rank, part);
        if parts.len() == members.len() {
            let parts = std::mem::take(&mut parts).into_values().collect();
            tell(members, &Message::Combined(call.combine(parts)));
            first = None;
            number += 1;
        }
    }
    Ok(())
}
