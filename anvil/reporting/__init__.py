"""The result of a review or a loop, and its renderings: terminal, HTML, Markdown, SARIF and frames."""
