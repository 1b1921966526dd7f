"""A small change and a finding about it, which many tests share."""

from tests.support.repos import build_new_files_diff

MODEL = "openai-chat:scripted"
DIFF = build_new_files_diff({"app.py": "def mean(values):\n    return sum(values) / len(values)\n"})
FINDING = {
    "path": "app.py",
    "quote": "return sum(values) / len(values)",
    "severity": "high",
    "message": "An empty list divides by zero.",
}


def generate_files(count, line_count=12):
    """Generate `count` files, each of which about fills a bundle of 500 characters."""
    return {
        f"pkg/m{n:03}.py": "".join(f"value_{n}_{line} = compute({line})\n" for line in range(line_count))
        for n in range(count)
    }
