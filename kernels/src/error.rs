//! The ways in which a device cannot be opened, or stops working.

/// After any of these, the device cannot be used again.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// The settings or the model ask for what this machine cannot do. The message names the cure.
    #[error("{0}")]
    Refused(String),
    /// A call to the CUDA driver failed. The message has the driver's own words, and no cure.
    #[error("{0}")]
    Driver(String),
    /// The CUDA driver could not allocate. The message has the driver's own words, and no cure.
    #[error("{0}")]
    GpuOutOfMemory(String),
    /// Any other failure while the device worked. The message names the cure, if there is one.
    #[error("{0}")]
    Failed(String),
    /// A rank of a split model cannot be reached, or has dropped out. The group may form again later.
    #[error("{0}")]
    RankLost(String),
    /// A caller broke a device's contract, which is a bug in gptoss.
    #[error("internal error: {0}")]
    Internal(String),
}

impl DeviceError {
    pub fn no_draft_model() -> Self {
        Self::Internal("this device has no draft model".into())
    }
}
