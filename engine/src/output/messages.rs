//! Follows the messages of a Harmony reply. Control tokens are always structure, and text never is.

use std::sync::Arc;

use super::events::{EventWriter, MessageKind};
use super::header::{Body, Header, Marker, Place};
use super::{Opening, Section, TextKind};
use crate::tokenizer::Tokenizer;

/// A control token, by what it does to the structure of a reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Control {
    Start,
    Marker(Marker),
    Message,
    End,
    Call,
    Return,
}

impl Control {
    pub fn of(token: u32, tokenizer: &Tokenizer) -> Option<Self> {
        let ids = tokenizer.controls();
        [
            (ids.start, Self::Start),
            (ids.channel, Self::Marker(Marker::Channel)),
            (ids.constrain, Self::Marker(Marker::Constrain)),
            (ids.message, Self::Message),
            (ids.end, Self::End),
            (ids.call, Self::Call),
        ]
        .into_iter()
        .find_map(|(id, control)| (id == token).then_some(control))
        .or_else(|| tokenizer.stop_tokens().contains(&token).then_some(Self::Return))
    }

    pub fn is_stop(self) -> bool {
        matches!(self, Self::Call | Self::Return)
    }
}

enum State {
    Header(Header),
    Body(Section),
}

/// Alternates between a header and the body that it opens, and hands the bodies to an [`EventWriter`].
pub(super) struct MessageParser {
    tools: Arc<[String]>,
    state: State,
}

impl MessageParser {
    pub fn new(opening: Opening, tools: Arc<[String]>, writer: &mut EventWriter) -> Self {
        let mut parser = Self { tools, state: State::Header(Header::new(Place::ReplyStart)) };
        if opening == Opening::Answer {
            parser.open_body(Body::empty(MessageKind::Text(TextKind::Answer)), writer);
        }
        parser
    }

    pub fn section(&self) -> Section {
        match self.state {
            State::Header(_) => Section::Header,
            State::Body(section) => section,
        }
    }

    pub fn text(&mut self, text: String, writer: &mut EventWriter) {
        let State::Header(header) = &mut self.state else { return writer.write(text) };
        // The header takes one character at a time, so that where it ends does not depend on the tokenizer.
        let mut rest = text.chars();
        if let Some(mut body) = rest.find_map(|character| header.push(character, &self.tools)) {
            body.text.push_str(rest.as_str());
            self.open_body(body, writer);
        }
    }

    pub fn control(&mut self, control: Control, writer: &mut EventWriter) {
        let next_header = match (control, &mut self.state) {
            (Control::Marker(marker), State::Header(header)) => return header.mark(marker),
            (Control::Message, State::Header(header)) => {
                let kind = header.opened_kind(&self.tools);
                return self.open_body(Body::empty(kind), writer);
            }
            // These two mean nothing inside a body.
            (Control::Message | Control::Marker(Marker::Constrain), State::Body(_)) => return,
            // The model has left out `<|end|><|start|>assistant`.
            (Control::Marker(Marker::Channel), State::Body(_)) => {
                let mut header = Header::new(Place::BetweenMessages);
                header.mark(Marker::Channel);
                header
            }
            (Control::Start, _) => Header::new(Place::AfterStart),
            (Control::End, _) => Header::new(Place::BetweenMessages),
            (Control::Call | Control::Return, _) => Header::new(Place::ReplyStart),
        };
        if let State::Header(header) = &self.state
            && let Some(body) = header.body_when_closed(control == Control::Call, &self.tools)
        {
            self.open_body(body, writer);
        }
        writer.close();
        self.state = State::Header(next_header);
    }

    /// The output ends here, without a closing token.
    pub fn cut_off(&mut self, writer: &mut EventWriter) {
        if let State::Header(header) = &self.state
            && let Some(body) = header.body_when_cut_off(&self.tools)
        {
            self.open_body(body, writer);
        }
    }

    fn open_body(&mut self, body: Body, writer: &mut EventWriter) {
        self.state = State::Body(match body.kind {
            MessageKind::Text(TextKind::Reasoning) => Section::Reasoning,
            MessageKind::Text(TextKind::Preamble | TextKind::Answer) => Section::Content,
            MessageKind::Call(_) => Section::Call,
        });
        writer.open(body.kind);
        writer.write(body.text);
    }
}
