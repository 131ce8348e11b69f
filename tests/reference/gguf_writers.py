"""Runs llama.cpp's converter and Ollama's `create` on a tiny checkpoint that has gpt-oss's whole vocabulary."""

import base64
import json
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import harmony_oracle
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import TikTokenConverter

VOCAB_SIZE = 201_088
FIRST_SPECIAL = 199_998
NAMED = {
    199_998: "startoftext",
    199_999: "endoftext",
    200_002: "return",
    200_003: "constrain",
    200_005: "channel",
    200_006: "start",
    200_007: "end",
    200_008: "message",
    200_012: "call",
    200_018: "endofprompt",
}
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# llama.cpp knows a tokenizer by how it cuts a test text, so this must be o200k's own pattern.
PATTERN = "|".join(
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTION}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTION}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def save_tokenizer(folder: Path) -> None:
    lines = (harmony_oracle.o200k_folder() / "o200k_base.tiktoken").read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    specials = [f"<|{NAMED.get(id, f'reserved_{id}')}|>" for id in range(FIRST_SPECIAL, max(NAMED) + 1)]
    with patch.object(TikTokenConverter, "load_tiktoken_bpe", return_value=ranks):
        converted = TikTokenConverter(pattern=PATTERN, extra_special_tokens=specials).converted()
    transformers.PreTrainedTokenizerFast(tokenizer_object=converted, eos_token="<|return|>").save_pretrained(
        folder
    )


def widen(source: Path, folder: Path, embeddings: dict[str, torch.Tensor]) -> None:
    """Copies the checkpoint in `source` with other embeddings, which have a row for each token of o200k."""
    folder.mkdir()
    tensors: dict[str, torch.Tensor] = {}
    for shard in source.glob("*.safetensors"):
        tensors |= load_file(shard)
    save_file(tensors | embeddings, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config |= {"vocab_size": VOCAB_SIZE, "eos_token_id": 200_002, "pad_token_id": 199_999}
    (folder / "config.json").write_text(json.dumps(config))


def convert(writers: Path, *arguments: str | Path) -> None:
    script = str(writers / "llama.cpp/bin/convert_hf_to_gguf.py")
    # In this process, since importing PyTorch takes longer than the conversion.
    with patch.object(sys, "argv", [script, *map(str, arguments)]), patch("logging.basicConfig"):
        runpy.run_path(script, run_name="__main__")


def create(ollama: Path, home: Path, name: str, modelfile: str) -> None:
    """Ollama's own server does the work, on loopback, with its store in `home`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    home.mkdir(exist_ok=True)
    (home / "Modelfile").write_text(modelfile)
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
    }

    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [ollama, *arguments], cwd=home, env=variables, capture_output=True, text=True, check=False
        )

    with (
        (home / "log").open("w") as log,
        subprocess.Popen([ollama, "serve"], env=variables, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None and run("list").returncode:
                time.sleep(0.1)
            created = run("create", name)
        finally:
            server.terminate()
    if created.returncode:
        raise SystemExit(
            f"ollama create failed: {created.stderr[-500:]}\n{(home / 'log').read_text()[-2000:]}"
        )


def write_all(folder: Path, writers: Path) -> None:
    """FOLDER/base and FOLDER/original hold the same weights under their two namings."""
    hidden = json.loads((folder / "base/config.json").read_text())["hidden_size"]
    embedding = torch.randn(VOCAB_SIZE, hidden).bfloat16()
    lm_head = (torch.randn(VOCAB_SIZE, hidden) * 2 / hidden**0.5).bfloat16()
    root, original = folder / "o200k", folder / "o200k-original"
    widen(folder / "base", root, {"model.embed_tokens.weight": embedding, "lm_head.weight": lm_head})
    widen(folder / "original", original, {"embedding.weight": embedding, "unembedding.weight": lm_head})
    save_tokenizer(root)

    convert(writers, root, "--outtype", "q8_0", "--outfile", folder / "q8.gguf")
    (folder / "split").mkdir()
    convert(
        writers,
        root,
        "--outtype",
        "bf16",
        "--split-max-tensors",
        "20",
        "--outfile",
        folder / "split/bf16.gguf",
    )

    modelfile = f"FROM {root}\nPARAMETER top_k 7\n"
    create(writers / "ollama/bin/ollama", folder / "ollama", "gpt-oss:20b", modelfile)
    # Ollama's first files of gpt-oss were made from `original/`, which names no architecture and has no tokenizer.
    config = json.loads((original / "config.json").read_text()) | {"architectures": ["GptOssForCausalLM"]}
    (original / "config.json").write_text(json.dumps(config))
    os.link(root / "tokenizer.json", original / "tokenizer.json")
    create(writers / "early-ollama/bin/ollama", folder / "early-ollama", "gpt-oss", f"FROM {original}\n")
