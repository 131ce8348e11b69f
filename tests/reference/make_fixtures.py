"""Writes the expected logprobs in tests/fixtures, or checks that they are still what they were."""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import variants

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
TINY_LENGTHS = {"basic": 4400, "odd": 4400, "outliers": 600, "massive": 600, "deep": 300, "uneven": 300}
NEAR_MISS_LENGTH = 600
DEMO_LENGTH = 400
LOSSY_DENSE = ("int6_dense", "mxfp4_dense")
DONOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN_STAND_IN = ["cargo", "run", "--quiet", "--package", "gptoss-tests", "--bin", "stand-in"]

Fixture = dict[str, Any]


def checksum(folder: Path) -> str:
    """SHA-256 of config.json and then the shards by name, as `expected::checksum` computes it."""
    digest = hashlib.sha256()
    for path in [folder / "config.json", *sorted(folder.glob("*.safetensors"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def decimals(scores: list[float], places: int) -> list[float]:
    return [round(score, places) for score in scores]


def measure(folder: Path, tokens: list[int]) -> Fixture:
    return {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "checksum": checksum(folder),
        "tokens": tokens,
        "float32": decimals(variants.score(variants.load(folder), tokens), 6),
        "bf16": decimals(variants.score(variants.load(folder, torch.bfloat16), tokens), 4),
        "int8": decimals(variants.score_rounded(folder, tokens), 4),
        "near_misses": {},
    }


def measure_lossy_settings(folder: Path, tokens: list[int]) -> Fixture:
    def score_dense(of_q_and_o: variants.Rounding, of_k_and_v: variants.Rounding) -> list[float]:
        return decimals(variants.score(variants.with_dense(folder, of_q_and_o, of_k_and_v), tokens), 6)

    return {
        "int6_dense": score_dense(variants.through_int6, variants.through_stored_int8),
        "mxfp4_dense": score_dense(variants.through_mxfp4, variants.through_mxfp4),
        "fp8_cache": decimals(variants.score_rounded(folder, tokens, torch.float8_e4m3fn), 4),
    }


def tiny_fixture(name: str, stand_in: list[str]) -> Fixture:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([*stand_in, name, folder], check=True, cwd=ROOT)
        size = json.loads((folder / "config.json").read_text())["vocab_size"]
        noise = hashlib.shake_128(name.encode()).digest(4 * TINY_LENGTHS[name])
        tokens = (np.frombuffer(noise, "<u4") % size).tolist()
        fixture = measure(folder, tokens)
        if name == "basic":
            fixture |= measure_lossy_settings(folder, tokens[:NEAR_MISS_LENGTH])
            for miss, load in variants.NEAR_MISSES.items():
                scores = variants.score(load(folder), tokens[:NEAR_MISS_LENGTH])
                fixture["near_misses"][miss] = decimals(scores, 4)
        return fixture


def demo_fixture(folder: Path) -> Fixture:
    """Also scores the text with the donor, to show what the conversion costs."""
    text = (FIXTURES / "demo.txt").read_text()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(DONOR)
    text_tokens = tokenizer.encode(text, add_special_tokens=False)
    tokens = text_tokens[:DEMO_LENGTH]
    if len(tokens) < DEMO_LENGTH:
        raise SystemExit(f"demo.txt has only {len(tokens)} tokens; lengthen it to {DEMO_LENGTH}")
    fixture = measure(folder, tokens) | measure_lossy_settings(folder, tokens)
    donor = transformers.AutoModelForCausalLM.from_pretrained(DONOR, dtype=torch.float32)
    fixture["donor"] = decimals(variants.score(donor, tokens), 4)
    fixture["donor_tokens"] = text_tokens
    for series in ("donor", "float32", "int8", *LOSSY_DENSE, "fp8_cache"):
        print(f"demo: perplexity of {series}: {np.exp(-np.mean(fixture[series])):.2f}")
    return fixture


def errors(left: list[float], right: list[float]) -> Any:
    return np.abs(np.array(left) - np.array(right[: len(left)]))


def report(name: str, fixture: Fixture) -> None:
    rounded = {key: fixture[key] for key in ("bf16", "int8", *LOSSY_DENSE, "fp8_cache") if key in fixture}
    for series, scores in (rounded | fixture["near_misses"]).items():
        error = errors(scores, fixture["float32"])
        figures = (
            f"median {np.median(error):.4f}, mean {error.mean():.4f}, p99 {np.quantile(error, 0.99):.4f}"
        )
        print(f"{name}: {series} from float32: {figures}")


def differences(stored: Fixture, fresh: Fixture) -> list[str]:
    found = [key for key in ("checksum", "tokens", "donor_tokens") if stored.get(key) != fresh.get(key)]
    found += sorted(stored.keys() ^ fresh.keys())
    if found or stored["near_misses"].keys() != fresh["near_misses"].keys():
        return found or ["near_misses"]
    exact = [(key, stored[key], fresh[key]) for key in ("float32", "donor", *LOSSY_DENSE) if key in fresh]
    exact += [(miss, stored["near_misses"][miss], scores) for miss, scores in fresh["near_misses"].items()]
    found += [key for key, old, new in exact if np.quantile(errors(old, new), 0.99) > 0.0005]
    # Rounding falls differently on another processor, so only the size of its error repeats.
    for key in sorted({"bf16", "int8", "fp8_cache"} & fresh.keys()):
        old, new = (errors(fixture[key], fixture["float32"]).mean() for fixture in (stored, fresh))
        if not 0.8 < new / old < 1.25:
            found.append(key)
    return found


def write(path: Path, fixture: Fixture) -> None:
    lines = [f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in fixture.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="compare with the stored fixtures; write nothing"
    )
    parser.add_argument("--demo", type=Path, metavar="DIR", help="the folder that `gptoss pull demo` made")
    parser.add_argument(
        "--stand-in", metavar="PROGRAM", help="a built `stand-in`; otherwise cargo builds one"
    )
    parser.add_argument("--only", choices=[*TINY_LENGTHS, "demo"])
    arguments = parser.parse_args()
    if arguments.only == "demo" and not arguments.demo:
        parser.error("--only demo needs --demo DIR")
    transformers.logging.disable_progress_bar()
    stand_in = [arguments.stand_in] if arguments.stand_in else RUN_STAND_IN

    failed = False
    for name in [arguments.only] if arguments.only else [*TINY_LENGTHS, *["demo"] * bool(arguments.demo)]:
        fixture = demo_fixture(arguments.demo) if name == "demo" else tiny_fixture(name, stand_in)
        report(name, fixture)
        path = FIXTURES / f"{name}.json"
        if not arguments.check:
            write(path, fixture)
        elif found := differences(json.loads(path.read_text()), fixture):
            print(f"{path} differs in {', '.join(found)}; run this without --check", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
