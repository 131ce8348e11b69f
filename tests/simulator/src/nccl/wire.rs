//! The messages between a rank and its hub. Each is a tag, then numbers and byte strings with their lengths.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use super::call::{Call, DataType, Operation};

/// Where a rank runs.
#[derive(Clone, PartialEq)]
pub struct Seat {
    pub host: String,
    pub device: usize,
}

pub struct Join {
    /// The token in the unique id.
    pub token: u64,
    pub rank: usize,
    pub ranks: usize,
    pub seat: Seat,
    /// Whether the hub is a thread of this rank's process.
    pub owns_hub: bool,
}

pub enum Message {
    /// A rank's first message.
    Join(Join),
    /// All ranks have joined, and sit here.
    Welcome(Vec<Seat>),
    /// The ranks disagree, for this cause.
    Refusal(String),
    /// A rank enters its next collective, with the contents of its send buffer.
    Part(Call, Vec<u8>),
    /// Another rank has entered the collective of this number, counted from 1.
    Entered(u64),
    /// What all ranks receive from their current collective.
    Combined(Vec<u8>),
}

#[derive(Default)]
struct Encoder(Vec<u8>);

impl Encoder {
    fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64);
        self.0.extend(bytes);
        self
    }

    fn seat(&mut self, seat: &Seat) -> &mut Self {
        self.bytes(seat.host.as_bytes()).number(seat.device as u64)
    }

    fn call(&mut self, call: &Call) -> &mut Self {
        match call.operation {
            Operation::AllReduce => self.number(0),
            Operation::AllGather => self.number(1),
            Operation::Broadcast { root } => self.number(2).number(root as u64),
        };
        self.number(call.data_type.number().into()).number(call.count).number(call.in_graph.into())
    }
}

struct Decoder<'a>(&'a TcpStream);

impl Decoder<'_> {
    fn number(&mut self) -> Option<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    fn bytes(&mut self) -> Option<Vec<u8>> {
        let len = self.number()?;
        let mut bytes = Vec::new();
        self.0.take(len).read_to_end(&mut bytes).ok()?;
        (bytes.len() as u64 == len).then_some(bytes)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?).ok()
    }

    fn seat(&mut self) -> Option<Seat> {
        Some(Seat { host: self.text()?, device: self.number()? as usize })
    }

    fn call(&mut self) -> Option<Call> {
        let operation = match self.number()? {
            0 => Operation::AllReduce,
            1 => Operation::AllGather,
            2 => Operation::Broadcast { root: self.number()? as usize },
            _ => return None,
        };
        let data_type = DataType::from_number(self.number()? as u32)?;
        Some(Call { operation, data_type, count: self.number()?, in_graph: self.number()? != 0 })
    }
}

impl Message {
    pub fn send(&self, mut socket: &TcpStream) -> io::Result<()> {
        let mut out = Encoder::default();
        match self {
            Self::Join(join) => out
                .number(0)
                .number(join.token)
                .number(join.rank as u64)
                .number(join.ranks as u64)
                .seat(&join.seat)
                .number(join.owns_hub.into()),
            Self::Welcome(seats) => {
                seats.iter().fold(out.number(1).number(seats.len() as u64), Encoder::seat)
            }
            Self::Refusal(cause) => out.number(2).bytes(cause.as_bytes()),
            Self::Part(call, part) => out.number(3).call(call).bytes(part),
            Self::Entered(number) => out.number(4).number(*number),
            Self::Combined(result) => out.number(5).bytes(result),
        };
        socket.write_all(&out.0)
    }

    /// The next message, or nothing if the connection has closed or carries something else.
    pub fn receive(socket: &TcpStream) -> Option<Self> {
        let mut input = Decoder(socket);
        Some(match input.number()? {
            0 => Self::Join(Join {
                token: input.number()?,
                rank: input.number()? as usize,
                ranks: input.number()? as usize,
                seat: input.seat()?,
                owns_hub: input.number()? != 0,
            }),
            1 => Self::Welcome((0..input.number()?).map(|_| input.seat()).collect::<Option<_>>()?),
            2 => Self::Refusal(input.text()?),
            3 => Self::Part(input.call()?, input.bytes()?),
            4 => Self::Entered(input.number()?),
            5 => Self::Combined(input.bytes()?),
            _ => return None,
        })
    }
}
