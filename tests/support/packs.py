"""A user pack that tests can break, and randomly generated pack inputs."""

import copy
import difflib
import json
from contextlib import suppress
from pathlib import Path

import anvil
from anvil.filesystem import get_bundled_directory

DOMAINS = sorted(
    directory.name
    for directory in get_bundled_directory("domains").iterdir()
    if (directory / "prompts").is_dir()
)
USER_PACK_ID = "work-items"

_PRELUDE = """
from dataclasses import replace
from anvil.engine.anchor_resolution import anchor_without_pack
from anvil.engine.records import Anchor
from anvil.packs import Document, EvidenceTool
"""


def create_user_pack(code="", *, rules=0):
    """Create the skeleton pack in the current directory, with `code` appended and `rules` extra rules."""
    directory = anvil.new_pack(USER_PACK_ID).resolve()
    if code:
        with (directory / "work_items.py").open("a") as module:
            module.write(_PRELUDE + code)
    for number in range(rules):
        front_matter = "match: ['*']\nneeds-expert-review: true"
        (directory / "rules" / f"rule-{number}.md").write_text(
            f"---\n{front_matter}\n---\nLook for fault {number}.\n"
        )
    return directory


def make_anchorer_source(*body):
    """Return source code that gives the pack an anchorer with this body."""
    lines = "".join(f"    {generate_line}\n" for generate_line in body)
    return f"def anchor(claim, subject):\n{lines}pack = replace(pack, anchorer=anchor)\n"


def replace_in_file(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def load_fixture_payload(domain, name="happy-path"):
    return json.loads((get_bundled_directory("fixtures") / domain / f"{name}.json").read_text())["input"][
        "payload"
    ]


def make_diff(path, before, after):
    lines = difflib.unified_diff(before.splitlines(True), after.splitlines(True), f"a/{path}", f"b/{path}")
    return "".join(lines)


def generate_payload(domain, random, steps=25):
    """Return the happy-path payload after random mutations of its values, ids and records."""
    payload = load_fixture_payload(domain)
    if "diff" in payload:
        return {
            **payload,
            "diff": payload["diff"] + "".join(_generate_file_diff(n, random) for n in range(4)),
        }
    for _ in range(steps):
        edited = copy.deepcopy(payload)
        _mutate_payload(edited, random)
        with suppress(anvil.InputError):
            if anvil.plan(input=edited, domain=domain).bundles:
                payload = edited
    return payload


def _generate_file_diff(number, random):
    templates = [
        "total_{} = compute(größe, {})",
        "- item {} of list {}",
        "  --gap-{}: {}px;",
        "return 结果[{}] - {}",
        "",
    ]

    def generate_line():
        return random.choice(templates).format(random.randrange(9), random.randrange(3)) + "\n"

    before = [generate_line() for _ in range(40)]
    after = [
        random.choice([generate_line(), "", original + generate_line()])
        if random.random() < 0.2
        else original
        for original in before
    ]
    return make_diff(f"src/модуль_{number}.ts", "".join(before), "".join(after))


def _mutate_payload(payload, random):
    slots, pending = [], [payload]
    while pending:
        container = pending.pop()
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            slots.append((container, key))
            pending += [value] if isinstance(value, dict | list) else []
    container, key = random.choice([slot for slot in slots if slot[0] is not payload] or slots)
    value, roll = container[key], random.random()
    if isinstance(container, list) and isinstance(value, dict) and roll < 0.8:
        renamed = {name: f"{value[name]}-副本é{len(container)}" for name in ("id", "name") if name in value}
        container.insert(random.randrange(len(container)), {**copy.deepcopy(value), **renamed})
    elif roll < 0.75:
        same_type_values = [
            h[k] for h, k in slots if type(h[k]) is type(value) and (k == key or isinstance(key, int))
        ]
        container[key] = copy.deepcopy(random.choice(same_type_values))
    else:
        del container[key]
