//! The sizes and constants of one gpt-oss model.

use serde::{Deserialize, Serialize};

/// The width of an attention head.
pub const HEAD_DIM: usize = 64;
/// The query heads that share one KV head.
pub const GQA_GROUP: usize = 8;

/// How far back a layer looks, which also decides the pool that holds its cache pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attention {
    Full,
    Window,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// A multiple of 64.
    pub hidden: usize,
    /// A multiple of 64.
    pub intermediate: usize,
    pub vocab_size: usize,
    pub kv_heads: usize,
    pub experts: usize,
    pub experts_per_token: usize,
    pub layers: Vec<Attention>,
    /// The keys that a window layer sees, the token's own included.
    pub window: usize,
    pub norm_epsilon: f32,
    pub swiglu_limit: f32,
    pub rope: Rope,
}

impl Shape {
    pub fn query_width(&self) -> usize {
        self.kv_width() * GQA_GROUP
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * HEAD_DIM
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    pub fn layers_of(&self, attention: Attention) -> usize {
        self.layers.iter().filter(|&&kind| kind == attention).count()
    }

    /// The place of `layer` among the layers that share its pool.
    pub fn slot_in_pool(&self, layer: usize) -> usize {
        self.layers[..layer].iter().filter(|&&kind| kind == self.layers[layer]).count()
    }

    /// The earliest key that the token at `position` sees.
    pub fn first_visible(&self, attention: Attention, position: usize) -> usize {
        match attention {
            Attention::Full => 0,
            Attention::Window => (position + 1).saturating_sub(self.window),
        }
    }
}

/// Rotary position embedding, with YaRN already folded into its numbers. Pair `i` is `(i, i + 32)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub frequencies: [f32; HEAD_DIM / 2],
    pub scale: f32,
}

impl Rope {
    /// The scaled cosines, then the scaled sines. The angle is an F32 product, as in the reference.
    pub fn rotation(&self, position: usize) -> [f32; HEAD_DIM] {
        let mut rotation = [0.0; HEAD_DIM];
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            rotation[pair] = cos as f32 * self.scale;
            rotation[pair + HEAD_DIM / 2] = sin as f32 * self.scale;
        }
        rotation
    }
}
