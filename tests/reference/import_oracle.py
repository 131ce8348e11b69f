"""Has the real tools write each kind of weights that gptoss imports, and `transformers` say what each should score.

import_oracle.py FOLDER WRITERS     FOLDER/base holds a tiny checkpoint, and FOLDER gains the rest.
                                    WRITERS is the folder that tests/install/gguf-writers prints.
"""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import gguf_writers
import torch
import transformers
import variants

peft = import_module("peft")

LENGTH = 300
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# For each adapter: the size of its second factors, and its settings.
ADAPTERS: dict[str, tuple[float, dict[str, Any]]] = {
    "attention": (
        0.02,
        {
            "target_modules": ATTENTION,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.o_proj": 24},
        },
    ),
    "dora": (0.05, {"target_modules": ATTENTION, "use_dora": True}),
    "beyond-attention": (
        0.02,
        {
            "target_modules": ["v_proj", "embed_tokens", "lm_head"],
            "target_parameters": ["mlp.router.weight"],
            "modules_to_save": ["input_layernorm"],
            "bias": "all",
        },
    ),
    "biased": (0.05, {"target_modules": ATTENTION, "lora_bias": True}),
    "faint-experts": (0.0002, {"target_modules": [], "target_parameters": EXPERTS}),
    # PEFT warns that this `alpha_pattern` matches no module, and applies it to the parameter all the same.
    "strong-experts": (
        0.1,
        {"target_modules": ["q_proj"], "target_parameters": EXPERTS, "alpha_pattern": {"down_proj": 4}},
    ),
}


def expect(path: Path, model: Any) -> None:
    """Writes the scores of a float32 `model` as a fixture. It leaves the model in BF16."""
    tokens = torch.randint(
        model.config.vocab_size, (LENGTH,), generator=torch.Generator().manual_seed(0)
    ).tolist()
    scores = {"float32": variants.score(model, tokens)}
    # A model that is loaded in BF16 keeps its rotary frequencies, which are a buffer, in float32.
    for weights in model.parameters():
        weights.data = weights.data.bfloat16()
    scores["bf16"] = variants.score(model, tokens)
    path.write_text(json.dumps({"tokens": tokens, **scores, "int8": [], "checksum": "", "near_misses": {}}))


def expert_weights(model: Any) -> list[Any]:
    return [weights for name, weights in model.named_parameters() if name.endswith(tuple(EXPERTS))]


def save_in_mxfp4(base: Path, folder: Path) -> None:
    """`transformers` keeps MXFP4 only with a Triton kernel from the hub, which lays the experts out for a GPU and back.
    Here that layout is the stored one. The modules, their dtypes and the saving are all `transformers`'s own."""

    def unchanged(data: Any) -> Any:
        return SimpleNamespace(
            storage=SimpleNamespace(data=data, layout=SimpleNamespace(unswizzle_data=lambda d: d))
        )

    kernel = MagicMock()
    kernel.matmul_ogs.PrecisionConfig = SimpleNamespace
    with (
        patch("transformers.quantizers.quantizer_mxfp4.get_current_accelerator", return_value=None),
        patch("transformers.integrations.mxfp4.get_current_accelerator", return_value=None),
        patch("transformers.integrations.hub_kernels.get_kernel", return_value=kernel),
        patch("transformers.integrations.mxfp4.swizzle_mxfp4", lambda w, s, _: (unchanged(w), unchanged(s))),
        patch("transformers.integrations.mxfp4._load_megablocks_kernel"),
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
        model.save_pretrained(folder)


def save_exports(folder: Path) -> None:
    base = folder / "base"
    expect(folder / "base.json", variants.load(base))
    save_in_mxfp4(base, folder / "mxfp4")

    model = variants.load(base)
    for layer in model.model.layers:
        weights = layer.self_attn.o_proj.weight
        weights.copy_((weights + weights.std() / 2 * torch.randn_like(weights)).bfloat16())
    expect(folder / "bf16.json", model)
    model.save_pretrained(folder / "bf16", max_shard_size="1MB")


def save_adapter(folder: Path, name: str) -> None:
    size, settings = ADAPTERS[name]
    model = peft.get_peft_model(
        variants.load(folder / "base"), peft.LoraConfig(r=4, lora_alpha=8, **settings)
    )
    for key, weights in model.named_parameters():
        if "lora_B" in key or "lora_embedding_A" in key:
            weights.copy_(size * torch.randn_like(weights))
        elif weights.requires_grad and not any(factor in key for factor in ("lora_A", "lora_embedding_B")):
            weights.copy_((weights * (1 + torch.randn_like(weights) / 8)).bfloat16())
    model.save_pretrained(folder / name)
    merged = model.merge_and_unload()
    if name.endswith("experts"):
        merged.save_pretrained(folder / f"{name}-merged")
        round_experts(merged, folder, name)
    expect(folder / f"{name}.json", merged)


def round_experts(merged: Any, folder: Path, name: str) -> None:
    """Rounds the experts to MXFP4, and writes how much of their change survives that, over all weights."""
    change = error = 0.0
    for tuned, base in zip(
        expert_weights(merged), expert_weights(variants.load(folder / "base")), strict=True
    ):
        rounded = variants.through_mxfp4(tuned.mT.contiguous()).mT
        change += float((tuned - base).square().sum())
        error += float((tuned - rounded).square().sum())
        tuned.copy_(rounded)
    (folder / f"{name}.survives").write_text(f"{100 * max(0.0, 1 - error / change):.1f}")


def main() -> None:
    folder, writers = (Path(argument).resolve() for argument in sys.argv[1:])
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    save_exports(folder)
    for name in ADAPTERS:
        save_adapter(folder, name)
    # The tools know nothing of the stand-in's own vocabulary.
    for export in ("mxfp4", "bf16", "faint-experts-merged", "strong-experts-merged"):
        shutil.copy(folder / "base/gptoss-vocabulary.json", folder / export)
    gguf_writers.write_all(folder, writers)
    expect(folder / "o200k.json", variants.load(folder / "o200k"))


if __name__ == "__main__":
    main()
