"""`onnx-poolgrad predict`"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.autodiff.linear_models import expand_linear_models
from onnx_poolgrad.cli.data_options import open_data
from onnx_poolgrad.cli.folders import is_folder
from onnx_poolgrad.cli.output import report, say
from onnx_poolgrad.cli.predict.cells import answer_cells, writing_rows
from onnx_poolgrad.cli.predict.generation import write_answers
from onnx_poolgrad.cli.predict.heads import CHOICE, Head, settle_heads
from onnx_poolgrad.cli.predict.masks import writing_masks
from onnx_poolgrad.cli.predict.scores import Scorer, as_truth
from onnx_poolgrad.cli.providers import providers_of
from onnx_poolgrad.cli.replacing import holds_weights
from onnx_poolgrad.data.batches import non_finite
from onnx_poolgrad.data.stored import StoredArrays, StoredData
from onnx_poolgrad.data.tables.columns import Columns
from onnx_poolgrad.data.tables.files import NOT_DELIMITED
from onnx_poolgrad.data.tables.table import Table
from onnx_poolgrad.data.text.chats import Chats
from onnx_poolgrad.errors import UnsupportedError, UsageError, warn
from onnx_poolgrad.export.inference_model import inference_model
from onnx_poolgrad.export.losses.trained_outputs import read_losses
from onnx_poolgrad.export.model_folder import MODEL_FILE
from onnx_poolgrad.graph.decoders import decoder_inputs
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.inference.forward_record import FORWARD_KEY
from onnx_poolgrad.io.models import data_files_of, load_model
from onnx_poolgrad.io.preparation import prepare
from onnx_poolgrad.io.safe_writing import check_writable, refuse_overwriting
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.providers import place
from onnx_poolgrad.trainer import plotting
from onnx_poolgrad.trainer.predicting import Predicted, Predictor


def run(options: argparse.Namespace) -> int:
    path = Path(options.model)
    path = path / MODEL_FILE if path.is_dir() else path
    outputs = list(filter(None, (options.output, options.plot)))
    _check_outputs(options, path)
    (data,) = open_data(options, {"the data": options.data}, outputs)
    threads = None if options.threads is None else checked_count("threads", options.threads, 1)
    placement = place(threads, providers_of(options))
    model = load_model(path)
    if FORWARD_KEY in model.metadata_props:
        model = inference_model(model)
    prepare(model)
    expand_linear_models(model)
    if _is_language_model(model, options):
        if not isinstance(data, Table):
            raise UsageError(
                "a language model answers chats or texts; Trainer.predict gives its logits on arrays"
            )
        if options.plot:
            raise UsageError("--plot draws a classifier's confusion matrix, and this is a language model")
        label = data.label or ["completion"] * len(data.text)  # So --text names the prompts.
        chats = Chats(data.path, data.tokenizer or path.parent, data.max_length, label, data.text)
        write_answers(model, chats, options, placement)
    else:
        _predict(model, data, options, placement)
    say(f"Wrote {' and '.join(outputs)}")
    return 0


def _check_outputs(options: argparse.Namespace, model: Path) -> None:
    files = list(filter(None, [options.output * (not is_folder(options.output)), options.plot]))
    if len(set(map(check_writable, files))) < len(files):
        raise UsageError("-o and --plot name the same file")
    for source in (model, *data_files_of(model)):
        refuse_overwriting(files, source, "the model")
    for file in filter(holds_weights, files):
        raise UsageError(f"cannot write {file}: it holds a model or a checkpoint")
    if Path(options.output).suffix.lower() in NOT_DELIMITED:
        raise UsageError(f"cannot write {options.output}: the answers are a CSV or TSV file")
    if options.plot:
        plotting.check_drawable(options.plot)


def _is_language_model(model: ir.Model, options: argparse.Namespace) -> bool:
    losses = [options.loss] if options.loss else read_losses(model).values()
    inputs = decoder_inputs(model.graph)
    return "next-token" in losses if losses else bool(inputs and inputs.caches)


def _predict(model: ir.Model, data: StoredData, options: argparse.Namespace, placement: Placement) -> None:
    if isinstance(data, Table) and "contrastive" in read_losses(model).values():
        texts = data.text or Columns.read(model.metadata_props).text
        if len(texts) > 1:  # Else the two would be read as one text.
            report("note", f"these are the embeddings of {texts[0]!r}; --text names another column")
        data.text = texts[:1]
    heads = settle_heads(model, options, data)
    scorers = list(map(Scorer, heads))
    if options.plot and [head.loss for head in heads] != [CHOICE]:
        raise UsageError("--plot draws a confusion matrix, which needs a model that chooses one class")
    batches = Predictor.of_model(model, placement).batches({}, data, options.batch_size)
    is_nan = False
    with _writing(options.output, heads, data, model.metadata_props) as write:
        for batch in batches:
            if any(np.shape(x)[:1] != batch.places.shape for x in batch.outputs.values()):
                raise UnsupportedError("the model's result has no row for each sample; see --prediction")
            for head, scorer in zip(heads, scorers, strict=True):
                result, answers, truth = batch.outputs[head.output], batch.examples.answers, None
                if answers is not None and head.columns and np.shape(answers)[1:] > (max(head.columns),):
                    truth = as_truth(head, result, answers[:, head.columns], False)
                elif answers is not None and len(heads) == 1:
                    truth = as_truth(head, result, answers, isinstance(data, StoredArrays))
                if truth is not None:
                    scorer.add(result, truth)
                elif options.plot:
                    raise UsageError(f"--plot needs labels, and {options.data} has none")
            is_nan = is_nan or bool(non_finite(batch.outputs, only_nan=True))
            write(batch, truth)
        if options.plot:
            scorers[0].draw(options.plot)
    for scorer in scorers:
        scorer.show()
    if is_nan:
        warn("the model gives NaN for some samples")
    if heads[0].is_guess:
        report(
            "note", "these are the model's own numbers; for a classifier's classes, add --loss cross-entropy"
        )


@contextlib.contextmanager
def _writing(
    path: str, heads: list[Head], data: StoredData, metadata: Mapping[str, str]
) -> Iterator[Callable[[Predicted, Array | None], None]]:
    if is_folder(path):
        with writing_masks(Path(path), heads, data, metadata) as add_masks:
            yield lambda batch, _: add_masks(batch)
    else:
        with writing_rows(path) as add:
            yield lambda batch, truth: add(
                [*batch.examples.names.items(), *answer_cells(heads, batch.outputs, truth)],
                batch.places.tolist(),
            )
