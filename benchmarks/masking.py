"""Masking: leaks of generated secrets, adversarial input, masks in real code, and a scanner's rules.

`MASKING_REPOSITORIES` lists checkouts, separated as in `PATH`. `MASKING_RULES` is a gitleaks configuration.
"""

import os
import re
import string
import subprocess
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

from anvil.engine.gate import Gate
from anvil.engine.masking import contains_mask, mask_secrets
from benchmarks.harness import Measurement
from benchmarks.secret_samples import SYNTAXES, UNTUNED_SYNTAXES, find_leaks

SAMPLE_COUNT = 6000
UNTUNED_SAMPLE_COUNT = 1000
SEED = 303
ADVERSARIAL_UNITS = (
    *(
        "password=",
        "password=a ",
        "password='",
        'password: "',
        "token:",
        "password>",
        "://a:",
        "a.password=b;",
    ),
    *(
        "Bearer ",
        " -u a:",
        "mysql ",
        "sk-",
        "eyJ",
        "-----BEGIN PRIVATE KEY-----",
        "_key aB3",
        "pass ",
        "ENV token ",
    ),
    *(
        "password value=",
        "kind: Secret\n",
        "?token=",
        "\n+++ a",
        "Authorization: Bearer $",
        "secret\n+ value: ",
    ),
    *(
        "login(",
        "login -p ",
        "login ",
        "@tcp(",
        "echo a | chpasswd ",
        "pw=f(",
        'auth "aB3$xY7!q" ',
        "key {\n",
    ),
    *('"aB3$xY7!q" ', "'aB3", " -w aB3xY7qZ1", "login(\n'aB3xY7qZ',\n", '"aB3\\', "a aaa-bbb-ccc-ddd "),
)
_PRINTABLE = string.ascii_letters + string.digits + string.punctuation + " "


def measure_cpu_seconds(text: str) -> float:
    started = time.process_time()
    mask_secrets(text)
    return time.process_time() - started


def measure_leaks() -> Iterator[Measurement]:
    for syntax in SYNTAXES:
        leak_count = len(list(find_leaks(syntax, SAMPLE_COUNT, SEED)))
        detail = f"{leak_count} of {SAMPLE_COUNT:,}"
        yield Measurement(
            f"Leaks: {syntax}", 100 * leak_count / SAMPLE_COUNT, "%", at_most=0.1, detail=detail
        )


def measure_untuned_leaks() -> Iterator[Measurement]:
    for syntax in UNTUNED_SYNTAXES:
        kinds = Counter(sample.kind for sample, _ in find_leaks(syntax, UNTUNED_SAMPLE_COUNT, SEED))
        detail = ", ".join(f"{kind} {count}" for kind, count in kinds.most_common())
        yield Measurement(
            f"Untuned leaks: {syntax}", 100 * kinds.total() / UNTUNED_SAMPLE_COUNT, "%", detail=detail
        )


def measure_adversarial_input() -> Iterator[Measurement]:
    timings = {
        unit: [measure_cpu_seconds(unit * (size // len(unit))) for size in (90_000, 900_000)]
        for unit in ADVERSARIAL_UNITS
    }
    unit, (small, large) = max(timings.items(), key=lambda item: item[1][1])
    yield Measurement("900 KB of `password=`", timings["password="][1], "s", at_most=1)
    yield Measurement("900 KB of the slowest repeated unit", large, "s", detail=f"`{unit!r}`")
    yield Measurement("That unit, 10x the input: time", large / small, "x", at_most=15)


def list_masked_lines(root: Path) -> tuple[int, list[tuple[str, str]]]:
    """The line count of a checkout's reviewable files, and the path and original text of each masked line."""
    paths = subprocess.check_output(["git", "-C", root, "ls-files", "-z"], text=True).split("\0")
    gate, line_count, masked_lines = Gate(), 0, []
    for path in paths:
        if not (root / path).is_file() or gate.is_hidden_path(path):
            continue
        data = (root / path).read_bytes()
        if b"\0" not in data and len(data) <= gate.max_bytes:
            text = data.decode(errors="replace")
            pairs = zip(text.split("\n"), mask_secrets(text, path=path).split("\n"), strict=True)
            masked_lines += [(path, line) for line, masked in pairs if line != masked]
            line_count += text.count("\n")
    return line_count, masked_lines


def generate_match(nodes: Any, random: Random) -> str:
    """A random string for a parsed regular expression. Optional parts are omitted."""
    parts = []
    for operator, argument in nodes:
        match str(operator):
            case "LITERAL":
                parts.append(chr(argument))
            case "IN" | "ANY" | "NOT_LITERAL":
                parser, compiler = import_module("re._parser"), import_module("re._compiler")
                pattern = compiler.compile(parser.SubPattern(parser.State(), [(operator, argument)]))
                parts.append(random.choice(pattern.findall(_PRINTABLE) or ["\n"]))
            case "BRANCH":
                parts.append(generate_match(random.choice(argument[1]), random))
            case "SUBPATTERN":
                parts.append(generate_match(argument[3], random))
            case "MAX_REPEAT" | "MIN_REPEAT":
                minimum, maximum, body = argument
                count = minimum and random.randint(minimum, min(maximum, minimum + 24))
                parts += [generate_match(body, random) for _ in range(count)]
    return "".join(parts)


def check_scanner_rules(config: Path) -> dict[str, bool]:
    """For each rule with a pattern, whether the secret in one generated match is masked completely."""
    results = {}
    for rule in tomllib.loads(config.read_text())["rules"]:
        if "regex" not in rule:
            continue
        source = rule["regex"].replace("(?i)", "").replace("[[:alnum:]]", "[A-Za-z0-9]")
        # A rule with a name, an operator and a value gets the usual spelling of the operator.
        source = re.sub(r"\(\?:=\|>\|.*?\{0,5\}", ' = "', source)
        text = generate_match(import_module("re._parser").parse(source), Random(f"{rule['id']} {SEED}"))
        match = re.search(source, text)
        secret = next(filter(None, match.groups()), match[0]) if match else text
        masked = mask_secrets(text)
        tail = secret.strip("\"' ")[-12:]
        results[rule["id"]] = contains_mask(masked) and tail[:6] not in masked and tail[6:] not in masked
    return results


def measure() -> Iterator[Measurement]:
    yield from measure_leaks()
    yield from measure_untuned_leaks()
    yield from measure_adversarial_input()
    for root in map(Path, filter(None, os.environ.get("MASKING_REPOSITORIES", "").split(os.pathsep))):
        line_count, masked_lines = list_masked_lines(root)
        detail = f"{len(masked_lines)} of {line_count:,}"
        yield Measurement(
            f"Masked lines: {root.name}",
            100_000 * len(masked_lines) / line_count,
            "per 100,000",
            detail=detail,
        )
    if config := os.environ.get("MASKING_RULES"):
        results = check_scanner_rules(Path(config))
        missed = [name for name, is_masked in results.items() if not is_masked]
        detail = f"{len(results)} rules; missed: {', '.join(missed)}"
        yield Measurement(
            "Scanner rules whose token is masked", 100 - 100 * len(missed) / len(results), "%", detail=detail
        )
