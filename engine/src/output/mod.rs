//! The output parser, which turns accepted tokens into typed events, one token at a time. It cannot fail.
//!
//! A token's bytes become text in [`utf8`]. [`messages`] then follows Harmony's structure, asking [`header`]
//! and [`tool_call`] what each message is, and [`events`] emits the bodies as [`Delta`]s.

mod events;
mod header;
mod messages;
mod stop_strings;
mod tool_call;
mod utf8;

use std::sync::Arc;

use crate::tokenizer::Tokenizer;
pub use events::{Delta, MESSAGE_SEPARATOR, TextKind};
use events::{EventWriter, MessageKind};
use messages::{Control, MessageParser};
pub(crate) use stop_strings::StopPatterns;
use utf8::Utf8Decoder;

/// What the tokens that follow a prompt mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Format {
    /// All text is one answer, and control tokens give it no structure.
    Text,
    /// `tools` are the names of the functions on offer, without `functions.`.
    Harmony { opening: Opening, tools: Arc<[String]> },
}

/// Where a Harmony prompt left off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// After `<|start|>assistant`.
    Header,
    /// At the start of an answer's body.
    Answer,
}

/// What in the text ended a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    StopToken,
    /// The stop string that the content reached. It is not part of the content.
    StopString(String),
}

/// The part of the reply that a token belongs to. Harmony's control tokens count as header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Header,
    Reasoning,
    Content,
    Call,
}

pub struct OutputParser {
    tokenizer: Arc<Tokenizer>,
    decoder: Utf8Decoder,
    /// `None` for [`Format::Text`].
    messages: Option<MessageParser>,
    writer: EventWriter,
    section: Section,
    reasoning_tokens: usize,
}

impl OutputParser {
    /// Stop strings watch the content only. Empty ones are ignored.
    pub fn new(tokenizer: Arc<Tokenizer>, format: Format, stop_strings: &[String]) -> Self {
        Self::with_patterns(tokenizer, format, &StopPatterns::new(stop_strings))
    }

    pub(crate) fn with_patterns(
        tokenizer: Arc<Tokenizer>,
        format: Format,
        stop_patterns: &StopPatterns,
    ) -> Self {
        let mut writer = EventWriter::new(stop_patterns);
        let messages = match format {
            Format::Harmony { opening, tools } => Some(MessageParser::new(opening, tools, &mut writer)),
            Format::Text => {
                writer.open(MessageKind::Text(TextKind::Answer));
                None
            }
        };
        Self {
            tokenizer,
            decoder: Utf8Decoder::default(),
            section: messages.as_ref().map_or(Section::Content, MessageParser::section),
            messages,
            writer,
            reasoning_tokens: 0,
        }
    }

    /// Appends the events that `token` causes, and says if the reply ends with it.
    ///
    /// Tokens after a stop token are parsed as a further reply. After a stop string nothing more is parsed.
    pub fn push(&mut self, token: u32, out: &mut Vec<Delta>) -> Option<Ending> {
        let control = Control::of(token, &self.tokenizer);
        if self.writer.stopped_at.is_none() {
            match control {
                Some(control) => self.push_control(control),
                None => self.push_text_token(token),
            }
            out.append(&mut self.writer.events);
        }
        match &self.writer.stopped_at {
            Some(stop_string) => Some(Ending::StopString(stop_string.clone())),
            None => control.is_some_and(Control::is_stop).then_some(Ending::StopToken),
        }
    }

    /// Appends whatever was held back, and the end of the open message. Call it however the reply ended.
    pub fn finish(&mut self, out: &mut Vec<Delta>) {
        self.flush_decoder();
        if let Some(messages) = &mut self.messages {
            messages.cut_off(&mut self.writer);
        }
        self.writer.close();
        out.append(&mut self.writer.events);
    }

    /// While inactive, a stop string is ordinary content. One that is completed later still counts.
    pub fn set_stop_strings_active(&mut self, active: bool) {
        self.writer.stop_strings.active = active;
    }

    /// The tokens so far that lay in the body of a reasoning message.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// The section of the last token pushed.
    pub fn section(&self) -> Section {
        self.section
    }

    pub fn made_call(&self) -> bool {
        self.writer.made_call
    }

    fn push_text_token(&mut self, token: u32) {
        let text = self.decoder.push(self.tokenizer.bytes(token));
        self.push_text(text);
        self.section = self.messages.as_ref().map_or(Section::Content, MessageParser::section);
        self.reasoning_tokens += usize::from(self.section == Section::Reasoning);
    }

    /// In plain text a stop token leaves the answer open, in case the caller goes on past it.
    fn push_control(&mut self, control: Control) {
        if self.messages.is_some() || control.is_stop() {
            self.flush_decoder();
        }
        if let Some(messages) = &mut self.messages {
            messages.control(control, &mut self.writer);
            self.section = Section::Header;
        }
    }

    fn push_text(&mut self, text: String) {
        match &mut self.messages {
            Some(messages) => messages.text(text, &mut self.writer),
            None => self.writer.write(text),
        }
    }

    /// Turns a character that was left unfinished into U+FFFD.
    fn flush_decoder(&mut self) {
        if let Some(replacement) = self.decoder.flush() {
            self.push_text(replacement.into());
        }
    }
}
