//! The forward pass, written once for every device and for both the model and its draft model.

/// The fused stages of a layer, over the batch that the implementer holds.
pub trait Stages {
    type Error;

    /// Starts the residual stream from the tokens' embeddings.
    fn embed(&mut self) -> Result<(), Self::Error>;
    /// RMSNorm, the QKV projection, RoPE and the write to the KV cache.
    fn qkv(&mut self, layer: usize) -> Result<(), Self::Error>;
    /// From here on only the batch's outputs matter, so the other tokens may be dropped.
    fn keep_outputs(&mut self) -> Result<(), Self::Error>;
    fn attend(&mut self, layer: usize) -> Result<(), Self::Error>;
    /// Adds attention's output projection to the residual stream.
    fn project(&mut self, layer: usize) -> Result<(), Self::Error>;
    /// RMSNorm, the router, and each token's top experts with their weights.
    fn route(&mut self, layer: usize) -> Result<(), Self::Error>;
    /// Adds those experts' weighted outputs to the residual stream.
    fn experts(&mut self, layer: usize) -> Result<(), Self::Error>;
}

/// Runs every layer. `qkv` stands in for `Stages::qkv`, because that is where a model saves hidden states for its draft
/// model, and where a draft model's first layer differs from the rest.
///
/// A layer adds to the residual stream only at the ends of `attention_block` and `experts_block`. So those are where
/// the GPUs of a split model sum their partial results.
pub fn forward_pass<S: Stages>(
    stages: &mut S,
    layers: usize,
    mut qkv: impl FnMut(&mut S, usize) -> Result<(), S::Error>,
) -> Result<(), S::Error> {
    stages.embed()?;
    for layer in 0..layers {
        qkv(stages, layer)?;
        // Every token's keys and values are now cached, and nothing else of the last layer reaches a later token.
        if layer + 1 == layers {
            stages.keep_outputs()?;
        }
        attention_block(stages, layer)?;
        experts_block(stages, layer)?;
    }
    Ok(())
}

fn attention_block<S: Stages>(stages: &mut S, layer: usize) -> Result<(), S::Error> {
    stages.attend(layer)?;
    stages.project(layer)
}

fn experts_block<S: Stages>(stages: &mut S, layer: usize) -> Result<(), S::Error> {
    stages.route(layer)?;
    stages.experts(layer)
}
