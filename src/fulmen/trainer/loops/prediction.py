"""Prediction."""

from __future__ import annotations

import contextlib
import itertools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.data.feed import Feed
from fulmen.data.samplers import RecordingBatchSampler, batches_in_steps, is_map_loader, with_attributes
from fulmen.trainer.loops.evaluation import InferenceLoop
from fulmen.trainer.progress import BATCH_END
from fulmen.utilities.apply_func import map_children, move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_NO_PREDICTION = "`predict_step` returned None. Return its result, or call `predict(..., return_predictions=False)`."


class PredictionLoop(InferenceLoop):
    """`trainer.predict_loop`."""

    current_batch: Any = None
    gathers_for_hooks = False  # whether the hooks of the epoch's end, and so a writer, get them too

    def __init__(self, trainer: Trainer | None = None, inference_mode: bool = True) -> None:
        super().__init__(trainer, "predict", inference_mode)
        self.return_predictions = True
        self.gathers = False  # whether the caller gets all ranks' predictions
        self.current_batch_indices: list[int] = []
        self.epoch_batch_indices: list[list[list[int]]] = []  # by loader, then by batch
        self._predictions: list[list[Any]] = []

    @property
    def predictions(self) -> list[Any]:
        """The outputs so far: a list of batches, or one such list for each of several loaders."""
        return self._predictions[0] if len(self._predictions) == 1 else self._predictions

    def setup_data(self) -> None:
        """Ask for the data, and have its loaders tell which samples each batch holds."""
        self._combined_loader = None
        if self.trainer.limit_predict_batches == 0:
            return
        self._load()
        assert self._combined_loader is not None
        self._combined_loader.flattened = [
            with_attributes(loader, batch_sampler=RecordingBatchSampler(loader.batch_sampler))
            if is_map_loader(loader) and loader.batch_sampler is not None
            else loader
            for loader in self._combined_loader.flattened
        ]

    def run(self) -> list[Any] | None:
        """Predict on every loader."""
        trainer = self.trainer
        hooks = self.context.hooks
        self.setup_data()
        if self.skip:
            return None
        self.reset()
        writers = [getattr(callback, "interval", None) for callback in trainer.callbacks]
        keeps = self.return_predictions or any(getattr(interval, "on_epoch", False) for interval in writers)
        with self._without_gradients():
            feeds = self._feeds()
            self._predictions, self.epoch_batch_indices = [[] for _ in feeds], [[] for _ in feeds]
            self._begin(feeds)
            for index, feed in enumerate(feeds):
                recorder = getattr(feed.combined.flattened[0], "batch_sampler", None)
                queue = recorder.queue if isinstance(recorder, RecordingBatchSampler) else None
                loader_idx = (index,) if len(feeds) > 1 else ()
                with contextlib.suppress(StopIteration):  # from a step that fetches its own batches
                    for batch, batch_idx, arguments in self._steps(feed, index, len(feeds) > 1):
                        real, self.current_batch = not trainer.is_filler_step, batch
                        self.current_batch_indices = queue.popleft() if queue and real else []
                        shown = (batch, (batch_idx, *loader_idx), arguments[0])
                        hooks.on_all("on_predict_batch_start", *self._for_hooks(*shown))
                        output = self.run_step(*arguments)
                        self.progress.phase = BATCH_END
                        hooks.on_all("on_predict_batch_end", output, *self._for_hooks(*shown))
                        self.current_batch = None
                        if output is None and self.return_predictions:
                            self.context.warn_once("no prediction", _NO_PREDICTION)
                        if keeps and real:
                            self._predictions[index].append(move_data_to_device(output, "cpu"))
                            self.epoch_batch_indices[index] += [self.current_batch_indices] if queue is not None else []
            if self.gathers_for_hooks:
                self._gather_all(feeds)
            hooks.on_all("on_predict_epoch_end")
            if self.gathers and not self.gathers_for_hooks:
                self._gather_all(feeds)
            results = self.predictions if self.return_predictions else None
            if trainer.dialect.old_hooks or not self.return_predictions:
                self._predictions = []
            self.epoch_batch_indices = []
            hooks.on_all("on_predict_end")
            hooks.on(trainer.strategy, "on_predict_end")
            if not trainer.dialect.forces_train_mode:
                self._restore_modes()
        return results

    def _collects_by_rank(self) -> bool:
        return not self.gathers or (not self.gathers_for_hooks and super()._collects_by_rank())

    def _gather_all(self, feeds: list[Feed]) -> None:
        for index, feed in enumerate(feeds if self.trainer.world_size > 1 else ()):
            self._predictions[index], self.epoch_batch_indices[index] = self._gather(index, feed.combined.flattened[0])

    def _gather(self, index: int, loader: Any) -> tuple[list[Any], list[list[int]]]:
        """All ranks' outputs, as the batches that one process would have returned, and those batches' indices."""
        mine = (self._predictions[index], self.epoch_batch_indices[index])
        strategy = self.trainer.strategy
        ranks = strategy.data_group.members_of(strategy.exchange(mine, "gathering predictions"))
        outputs = [output for theirs, _ in ranks for output in theirs]
        batches = [indices for _, theirs in ranks for indices in theirs]
        if len(batches) != len(outputs):  # no indices: a stream, or a loader that does not batch
            turns = itertools.zip_longest(*([[output] for output in theirs] for theirs, _ in ranks), fillvalue=[])
            return [output for turn in turns for single in turn for output in single], []
        rows = {
            sample: _row(output, position, len(indices))
            for output, indices in zip(outputs, batches, strict=True)
            for position, sample in enumerate(indices)
        }
        size = max(map(len, batches), default=1) if loader.batch_size is None else loader.batch_size
        batches = batches_in_steps(sorted(rows), size, steps=0)
        return [_joined([rows[sample] for sample in indices]) for indices in batches], batches


def _is_per_sample(output: Any, count: int) -> bool:
    if isinstance(output, list):
        return len(output) == count and not any(getattr(item, "shape", ())[:1] == (count,) for item in output)
    return getattr(output, "shape", ())[:1] == (count,)


class _Row:
    """One sample's slice of a tensor, array or list."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _row(output: Any, position: int, count: int) -> Any:
    if _is_per_sample(output, count):
        return _Row(output[position : position + 1])
    split = map_children(output, lambda child: _row(child, position, count))
    if split is output and output is not None:
        raise MisconfigurationException(
            f"`predict(gather=True)` needs one row for each of a batch's {count} samples, but `predict_step` returned"
            f" {f'the shape {tuple(output.shape)}' if hasattr(output, 'shape') else repr(output)}."
        )
    return split


def _joined(rows: list[Any]) -> Any:
    first = rows[0]
    if isinstance(first, _Row):
        values = [row.value for row in rows]
        if isinstance(first.value, list) or len({value.shape for value in values}) > 1:
            return [value[0] for value in values]
        return torch.cat(values) if isinstance(first.value, Tensor) else sys.modules["numpy"].concatenate(values)
    columns = iter(zip(*map(_children, rows), strict=True))
    return map_children(first, lambda _: _joined(list(next(columns))))


def _children(container: Any) -> list[Any]:
    found: list[Any] = []
    map_children(container, found.append)
    return found
