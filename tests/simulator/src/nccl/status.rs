//! `ncclResult_t` codes, and the causes that go with them.

use std::ffi::CStr;
use std::fmt;

use crate::error::{Code, Error};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    UnhandledCudaError = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

impl Status {
    pub fn because(self, cause: impl Into<String>) -> Failure {
        Failure { status: self, cause: cause.into() }
    }

    /// The meaning of any `ncclResult_t`.
    pub fn describe(number: u32) -> &'static CStr {
        match number {
            0 => c"no error",
            1 => c"unhandled cuda error",
            2 => c"unhandled system error",
            3 => c"internal error",
            4 => c"invalid argument",
            5 => c"invalid usage",
            6 => c"remote process exited or there was a network error",
            7 => c"operation in progress",
            8 => c"timeout",
            _ => c"unknown result code",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub cause: String,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.code {
            Code::InvalidValue => Status::InvalidArgument.because(error.cause),
            _ => Status::UnhandledCudaError.because(error.to_string()),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "nccl{:?}: {}", self.status, self.cause)
    }
}

/// Returns a failure with the given status unless the condition holds.
macro_rules! require {
    ($condition:expr, $status:ident, $($cause:tt)*) => {
        if !$condition {
            return Err($crate::nccl::status::Status::$status.because(format!($($cause)*)));
        }
    };
}
pub(crate) use require;
