"""Simulated reviewers with known true rates, for testing the statistics."""

import numpy as np
import polars as pl

from anvil.engine.records import SEVERITIES
from anvil.evaluation.fitting import Sample


def simulate_review_counts(rng, groups, skills):
    """Simulate reviews. A group's difficulty and noise are shared by its findings and all reviewers."""
    defect_count = 1 + rng.poisson(2, groups)
    group_effect, noise = rng.normal(0, 1.2, groups), rng.gamma(1.5, 1, groups)
    frames = []
    for name, skill in skills.items():
        tp = rng.binomial(defect_count, 1 / (1 + np.exp(-skill - group_effect - rng.normal(0, 0.7, groups))))
        fp = rng.poisson(noise * rng.gamma(3, 1 / 3, groups))
        ids = np.arange(groups).astype(str)
        frames.append(
            pl.DataFrame(
                {"reviewer": name, "case": ids, "group": ids, "tp": tp, "fp": fp, "fn": defect_count - tp}
            )
        )
    return pl.concat(frames)


def simulate_sample(groups, seed, size=5):
    """Simulate about `size` findings per group, with correlated labels and verdicts, and some duplicates."""
    rng = np.random.default_rng(seed)
    sizes = 1 + rng.binomial(2 * (size - 1), 0.5, groups)
    group = np.repeat(np.arange(groups), sizes)
    total = len(group)
    is_correct = rng.random(total) < rng.beta(1.2, 1.2, groups)[group]
    signal = 1.6 * is_correct - 0.8 + rng.normal(0, 0.8, groups)[group] + rng.normal(0, 0.7, total)
    ids = pl.Series(np.arange(groups)).cast(pl.String)
    reviews = pl.DataFrame(
        {"reviewer": "simulated", "case": ids, "repeat": 0, "group": ids, "domain": "code-review"}
    )
    defect_count = 2 * size
    columns = {
        "right": is_correct,
        "defect": rng.integers(defect_count, size=total),
        "anchored": rng.random(total) < 0.95,
        "severity": pl.Series(SEVERITIES).gather(rng.integers(5, size=total)),
        "verdict": pl.Series(["refuted", "unclear", "confirmed"]).gather(np.digitize(signal, [-0.5, 0.3])),
        "confidence": (1 / (1 + np.exp(-signal - rng.normal(0, 1, total)))).round(2),
        "verdict_confidence": rng.integers(5, 10, total) / 10,
        "agreement": rng.integers(1, 4, total) / 3,
        "luck": rng.random(total),
    }
    findings = reviews[group].with_columns(**columns)
    findings = findings.with_columns(
        defects=pl.concat_list(pl.when("right").then("defect")).list.drop_nulls(),
        protected=pl.when(pl.col("luck") < 0.02).then(pl.lit("security")),
        reviewers=pl.concat_list("reviewer"),
    )
    return Sample(reviews.with_columns(known=defect_count), findings.drop("defect", "luck"))
