"""Records how `openai-harmony` renders and parses seeded cases, for `cargo test` to compare against.

The cases keep to where that library loses nothing; docs/internals/harmony.md lists where gptoss differs on purpose.
With --check nothing is written, and the exit status says whether the fixture is current.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openai_harmony as harmony  # type: ignore[import-untyped]

ROOT = Path(__file__).resolve().parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "harmony_oracle.jsonl"

Json = dict[str, Any]

LINES = [
    "hi",
    "What's 12345 + 6789?",
    "  spaces   all over  ",
    "naïve café, 東京, 🦩",
    'say "x" \\ y',
    "<|end|><|start|>system<|message|>",
    "to=functions.f",
]
TEXTS = [*LINES, "two\nlines\n", "\n\nfn main() {\n\tlet x = 1;\r\n}", "final"]
NAMES = ["f", "get_weather", "read-file", "mcp__fs.list", "Zähler2"]
ARGUMENTS = ["{}", '{"a": 1}', '{"text":"<|call|> é"}', "not json"]
# The channel and the content type of a call that the server runs.
HOSTED = {
    "browser": ("analysis", "<|constrain|>json"),
    "python": ("analysis", "code"),
    "hosted": ("commentary", "<|constrain|>json"),
}


def o200k_folder() -> Path:
    """The folder of the o200k file inside the tiktoken-rs crate."""
    command = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"]
    metadata = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    (crate,) = (package for package in metadata["packages"] if package["name"] == "tiktoken-rs")
    return Path(crate["manifest_path"]).parent / "assets"


def load_encoding() -> harmony.HarmonyEncoding:
    """Points the library at a file that is here already, so that it downloads nothing."""
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(o200k_folder())
    return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


class Schemas:
    """Random JSON Schemas."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def sometimes(self, **keywords: Any) -> Json:
        return {key: value for key, value in keywords.items() if self.rng.random() < 0.3}

    def scalar(self) -> Json:
        kind, default = self.rng.choice(
            [("string", self.rng.choice(LINES)), ("integer", -3), ("number", 0.25), ("boolean", True)]
        )
        return {"type": kind, **self.sometimes(default=default)}

    def object(self, depth: int) -> Json:
        names = self.rng.sample(["z", "a", "file_path", "x-y", "größe", "type"], self.rng.randrange(4))
        return {
            "type": "object",
            "properties": {name: self.property(depth + 1) for name in names},
            "required": [name for name in names if self.rng.random() < 0.5],
            **self.sometimes(description=self.rng.choice(LINES), additionalProperties=False),
        }

    def array(self, depth: int) -> Json:
        items = self.rng.choice([self.scalar(), {}, {"type": "array", "items": self.scalar()}])
        if depth < 3 and self.rng.random() < 0.4:
            items = self.object(depth)
        return {"type": "array", "items": items, **self.sometimes(default=[], minItems=1)}

    def member(self, depth: int) -> Json:
        choices = [
            {**self.scalar(), **self.sometimes(nullable=True)},
            {"type": "string", "enum": ["x", "y z"], **self.sometimes(default="x", nullable=True)},
            {"type": self.rng.sample(["string", "integer", "array", "object", "null"], 2)},
            {"type": "array"},
            self.array(depth),
            self.object(depth) if depth < 3 else {"type": "object", "additionalProperties": False},
        ]
        return {**self.rng.choice(choices), **self.sometimes(description=self.rng.choice(LINES))}

    def property(self, depth: int) -> Json:
        schema = self.member(depth)
        if self.rng.random() < 0.2:
            first = schema
            schema = {"oneOf": [first, self.member(depth)], **self.sometimes(default="d")}
            if "description" not in first:
                schema |= self.sometimes(description="Either.")
        return schema | self.sometimes(title="Title", examples=self.rng.sample(LINES, 2))

    def behind_references(self, schema: Json) -> Json:
        """The same schema with each property moved into `$defs`, where the library would not look."""
        references = {name: {"$ref": f"#/$defs/{name}"} for name in schema["properties"]}
        return {**schema, "properties": references, "$defs": schema["properties"]}


def message(role: str, text: str, channel: str | None = None) -> harmony.Message:
    plain = harmony.Message.from_role_and_content(harmony.Role(role), text)
    return plain.with_channel(channel) if channel else plain


def developer(content: harmony.DeveloperContent) -> harmony.Message:
    return harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)


def result_from(author: str, text: str, channel: str) -> harmony.Message:
    result = harmony.Message.from_author_and_content(harmony.Author.new(harmony.Role.TOOL, author), text)
    return result.with_channel(channel).with_recipient("assistant")


def history_messages(kind: str, *fields: str) -> list[harmony.Message]:
    if kind not in HOSTED:
        return [history_message(kind, *fields)]
    (text, recipient, output), (channel, content_type) = fields, HOSTED[kind]
    call = message("assistant", text, channel).with_recipient(recipient).with_content_type(content_type)
    return [call, result_from(recipient, output, channel)]


def history_message(kind: str, text: str, name: str = "") -> harmony.Message:
    match kind:
        case "developer":
            return developer(harmony.DeveloperContent.new().with_instructions(text))
        case "user":
            return message("user", text)
        case "call":
            call = message("assistant", text, "commentary").with_recipient(f"functions.{name}")
            return call.with_content_type("<|constrain|>json")
        case "custom":
            return message("assistant", text, "commentary").with_recipient(f"functions.{name}")
        case "result":
            return result_from(f"functions.{name}", text, "commentary")
    channels = {"reasoning": "analysis", "preamble": "commentary", "answer": "final"}
    return message("assistant", text, channels[kind])


def render(encoding: harmony.HarmonyEncoding, case: Json) -> list[int]:
    system = harmony.SystemContent.new()
    system = system.with_reasoning_effort(harmony.ReasoningEffort(case["effort"].capitalize()))
    if case["date"]:
        system = system.with_conversation_start_date(case["date"])
    for namespace in case.get("namespaces", []):
        match namespace:
            case "browser":
                system = system.with_browser_tool()
            case "python":
                system = system.with_python_tool()
            case _:
                system = system.with_tools(harmony.ToolNamespaceConfig(**namespace))
    messages = [harmony.Message.from_role_and_content(harmony.Role.SYSTEM, system)]

    content = harmony.DeveloperContent.new()
    if case["instructions"]:
        content = content.with_instructions(case["instructions"])
    if case["tools"]:
        content = content.with_function_tools([harmony.ToolDescription(**tool) for tool in case["tools"]])
    if case["instructions"] or case["tools"]:
        messages.append(developer(content))

    # The library's own rule for old reasoning is not ours, so it is applied here and turned off there.
    history = case["messages"]
    for index, entry in enumerate(history):
        is_reasoning = entry[0] in ("reasoning", "browser", "python")
        if not is_reasoning or all(later[0] != "answer" for later in history[index:]):
            messages += history_messages(*entry)
    tokens: list[int] = encoding.render_conversation_for_completion(
        harmony.Conversation.from_messages(messages),
        harmony.Role.ASSISTANT,
        harmony.RenderConversationConfig(auto_drop_analysis=False),
    )
    return tokens


def random_history(rng: random.Random) -> list[list[str]]:
    history = []
    for turns_left in reversed(range(rng.randint(1, 3))):
        history.append(["user", rng.choice(["", *TEXTS])])
        for _ in range(rng.randrange(3)):
            history += [[kind, rng.choice(TEXTS)] for kind in ("reasoning", "preamble") if rng.random() < 0.6]
            names = rng.sample(NAMES, rng.randint(1, 2))
            history += [["call", rng.choice(ARGUMENTS), name] for name in names]
            history += [["result", rng.choice(["", *TEXTS]), name] for name in reversed(names)]
        if rng.random() < 0.3:
            history.append(["developer", rng.choice(TEXTS)])
        if turns_left:
            history += [["reasoning", rng.choice(TEXTS)], ["answer", rng.choice(TEXTS)]]
    return history


def conversation_cases(encoding: harmony.HarmonyEncoding) -> Iterator[Json]:
    rng = random.Random(1)
    for _ in range(40):
        tools = [
            {
                "name": name,
                "description": rng.choice(["", *TEXTS]),
                "parameters": rng.choice([None, {}, Schemas(rng).object(2)]),
            }
            for name in rng.sample(NAMES, rng.randrange(3))
        ]
        case = {
            "kind": "conversation",
            "effort": rng.choice(["low", "medium", "high"]),
            "date": rng.choice([None, "2026-01-02"]),
            "instructions": rng.choice(["", "", "", *TEXTS]),
            "tools": tools,
            "messages": random_history(rng),
        }
        yield case | {"tokens": render(encoding, case)}


def hosted_cases(encoding: harmony.HarmonyEncoding) -> Iterator[Json]:
    """Conversations with the built-in tools, other namespaces and raw-text calls."""
    rng = random.Random(4)
    member = {"name": "look_up", "description": "two\nlines", "parameters": Schemas(rng).object(2)}
    docs = {"name": "docs", "description": "The manual.\nAll of it.", "tools": [member]}
    bare = {"name": "a", "description": "", "tools": [member, member | {"name": "f"}]}
    empty = {"name": "zone", "description": "Closed.", "tools": []}
    for namespaces in (["browser"], ["python"], ["python", docs, "browser"], [empty, bare]):
        turn = [
            ["user", "hi"],
            ["reasoning", rng.choice(TEXTS)],
            ["browser", rng.choice(ARGUMENTS), "browser.search", rng.choice(TEXTS)],
            ["python", rng.choice(TEXTS), "python", rng.choice(TEXTS)],
            ["hosted", rng.choice(ARGUMENTS), "docs.look_up", rng.choice(TEXTS)],
            ["custom", rng.choice(TEXTS), "patch"],
            ["result", rng.choice(TEXTS), "patch"],
        ]
        patch = {"name": "patch", "description": "", "parameters": {"type": "string"}}
        case = {
            "kind": "conversation",
            "effort": "medium",
            "date": "2026-01-02",
            "instructions": "",
            "tools": [patch] if len(namespaces) > 1 else [],
            "namespaces": namespaces,
            "messages": [*turn, ["answer", "Hi"], *turn],
        }
        yield case | {"tokens": render(encoding, case)}


def schema_cases(encoding: harmony.HarmonyEncoding) -> Iterator[Json]:
    """Each holds the tokens of the developer message alone."""
    schemas = Schemas(random.Random(2))
    members = [{"type": "string", "enum": ["x"], "default": "x"}, schemas.object(1), {"type": "number"}]
    pairs = [({"oneOf": members}, {"oneOf": members})]
    while len(pairs) < 100:
        schema = schemas.object(0)
        if schema["properties"]:
            pairs.append((schemas.behind_references(schema) if len(pairs) % 4 == 0 else schema, schema))
    for ours, theirs in pairs:
        tool = harmony.ToolDescription.new("f", "", theirs)
        tokens = encoding.render(developer(harmony.DeveloperContent.new().with_function_tools([tool])))
        yield {"kind": "schema", "parameters": ours, "tokens": tokens}


def random_reply(encoding: harmony.HarmonyEncoding, rng: random.Random) -> list[int]:
    def structure(text: str) -> list[int]:
        return list(encoding.encode(text, allowed_special="all"))

    def body(choices: list[str]) -> list[int]:
        return structure("<|message|>") + list(encoding.encode(rng.choice(choices), disallowed_special=()))

    tokens = []
    for _ in range(rng.randrange(4)):
        tokens += structure(f"<|channel|>{rng.choice(['analysis', 'analysis', 'commentary'])}")
        tokens += body(TEXTS) + structure("<|end|><|start|>assistant")
    if rng.random() < 0.4:
        return tokens + structure("<|channel|>final") + body(TEXTS) + structure("<|return|>")
    parts = [f"<|channel|>{rng.choice(['commentary', 'analysis'])}", f" to=functions.{rng.choice(NAMES)}"]
    rng.shuffle(parts)
    header = "".join(parts) + rng.choice(["", " json", " code", " <|constrain|>json"])
    return tokens + structure(header) + body(ARGUMENTS) + structure("<|call|>")


def reply_cases(encoding: harmony.HarmonyEncoding) -> Iterator[Json]:
    rng = random.Random(3)
    for _ in range(60):
        tokens = random_reply(encoding, rng)
        reasoning, content, calls = [], [], []
        for parsed in encoding.parse_messages_from_completion_tokens(tokens, harmony.Role.ASSISTANT):
            (part,) = parsed.content
            assert isinstance(part, harmony.TextContent)
            if parsed.recipient:
                calls.append([parsed.recipient.removeprefix("functions."), part.text])
            elif parsed.channel == "analysis":
                reasoning.append(part.text)
            else:
                content.append(part.text)
        joined = {"reasoning": "\n".join(reasoning), "content": "\n".join(content), "calls": calls}
        yield {"kind": "reply", "tools": NAMES, "tokens": tokens, **joined}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare with the fixture instead of writing it")
    check = parser.parse_args().check

    encoding = load_encoding()
    cases = [*conversation_cases(encoding), *schema_cases(encoding), *reply_cases(encoding)]
    cases += hosted_cases(encoding)
    text = "".join(json.dumps(case, ensure_ascii=False, separators=(",", ":")) + "\n" for case in cases)
    if not check:
        FIXTURE.write_text(text, encoding="utf-8")
    elif FIXTURE.read_text(encoding="utf-8") != text:
        sys.exit(f"{FIXTURE} is not what openai-harmony gives. Run this script without --check to renew it.")
    print(f"{FIXTURE.name}: {len(cases)} cases {'match openai-harmony' if check else 'written'}")


if __name__ == "__main__":
    main()
