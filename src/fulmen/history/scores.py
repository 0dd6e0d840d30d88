"""What a metric's name and curve say: which way is better, what it covers, and whether it has diverged."""

import bisect
import functools
import math
import re

from fulmen.history.logs import Curve

_LESS = re.compile(r"loss|err|mse|mae|rmse|nll|perplexity|ppl|wer|cer|fid", re.IGNORECASE)
_MORE = re.compile(
    r"acc|f1|au[cr]|score|precision|recall|m?iou|dice|map|bleu|rouge|reward|psnr|ssim|r2|top\d|ndcg|mrr", re.IGNORECASE
)
# What `LearningRateMonitor`, `DeviceStatsMonitor`, `ThroughputMonitor` and `Rollback` log.
_GAUGE = re.compile(
    r"^(lr|learning_rate|rollbacks)($|[-/_])|[/_]lr$|-(momentum|weight_decay)$|StatsMonitor\.|_per_sec$|/mfu$"
    r"|^(train|validate|test|predict)/(time|batches|samples|lengths|flops)$"
)
_BLOW_UP_FACTOR, _BLOW_UP_FLOOR = 100, 10


@functools.cache
def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name.lower())


@functools.cache
def mode_of(name: str) -> str:
    """Either "min" or "max", or "last" if the name does not say which way is better."""
    words = _words(name)
    is_cost = any(map(_LESS.match, words)) or "loss" in name.lower()
    return "min" if is_cost else "max" if any(map(_MORE.match, words)) else "last"


@functools.cache
def is_gauge(name: str) -> bool:
    """Whether it tells how the training ran, and not how well the model does."""
    return _GAUGE.search(name) is not None


def is_of_validation(name: str) -> bool:
    return not {"val", "valid", "validation", "eval", "dev"}.isdisjoint(_words(name))


def is_of_test(name: str) -> bool:
    return "test" in _words(name)


def is_named_as_whole(name: str) -> bool:
    """For logs that come with no record of how each value was made."""
    bare = name.partition("/dataloader_idx_")[0]
    return not bare.endswith("_step") and (bare.endswith("_epoch") or is_of_validation(name) or is_of_test(name))


def latest_by(curve: Curve, step: float) -> tuple[float, float] | None:
    """The last point that was logged at or before a step."""
    index = bisect.bisect_right(curve[0], step) - 1
    return (curve[0][index], curve[1][index]) if index >= 0 else None


def divergence_of(curve: Curve, is_whole: bool) -> float | None:
    """The step since which a loss has been NaN, infinite, or far above where it began. One batch may be a spike."""
    steps, values = curve
    first = [abs(it) for it in values[:1] if math.isfinite(it)]
    limit, index = max(_BLOW_UP_FLOOR, _BLOW_UP_FACTOR * sum(first)), len(values)
    while index and not -math.inf < values[index - 1] <= limit:
        index -= 1
    is_spike = not is_whole and index == len(values) - 1 and math.isfinite(values[-1])
    return steps[index] if index < len(values) and not is_spike else None
