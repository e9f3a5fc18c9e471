"""`onnx-poolgrad train`"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable

from onnx_poolgrad.cli.output import report
from onnx_poolgrad.cli.providers import providers_of
from onnx_poolgrad.cli.train.claims import claim_outputs, output_paths
from onnx_poolgrad.cli.train.data import TrainingData
from onnx_poolgrad.cli.train.display import Display, scores_text
from onnx_poolgrad.cli.train.outputs import Outputs
from onnx_poolgrad.errors import DataError, DivergenceError, FileError, PoolGradError, UsageError
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.trainer.evaluation import Scores
from onnx_poolgrad.trainer.fitting import Progress
from onnx_poolgrad.trainer.history import Unfinished
from onnx_poolgrad.trainer.parallel import Ranks, launched_communicator
from onnx_poolgrad.trainer.signals import noting_stops
from onnx_poolgrad.trainer.trainer import Trainer

_OPTIMIZER_FLAGS = ("momentum", "weight_decay", "betas", "eps")
_RECIPE_FLAGS = ("accumulate", "max_grad_norm", "schedule", "warmup", "total_updates", "precision", "ema")
_SIGNALLED = 128


def run(options: argparse.Namespace) -> int:
    ranks = Ranks(launched_communicator())
    with ranks.ending_together(), contextlib.ExitStack() as claims:
        return _train(options, ranks, claims)


def _train(options: argparse.Namespace, ranks: Ranks, claims: contextlib.ExitStack) -> int:
    for flag, value in (("--keep-best", options.keep_best), ("--patience", options.patience)):
        if value is not None and not options.held_out:
            raise UsageError(f"{flag} needs --held-out, which may be a fraction such as 0.1")
    if options.no_merge and not options.inference_output:
        raise UsageError("--no-merge is a setting of --inference-output, which is not given")
    if options.save_every is not None and options.save_every < 1:
        raise UsageError(f"--save-every is {options.save_every}, expected at least 1")
    with ranks.failing_together():
        found = claim_outputs(options, claims) if ranks.rank == 0 else Unfinished()
    display = Display(is_shown=ranks.rank == 0)
    data = TrainingData.open(options, output_paths(options))
    trainer, epochs, unfinished = _begin(options, ranks, ranks.gather(found)[0], display.say)
    if data.held_out is not None:
        trainer.fit(data.training, 0, options.batch_size)  # Settles the classes, and their weights.
    outputs, has_stepped = Outputs(trainer, options, ranks), False
    history = outputs.history
    history.unfinished = unfinished
    scores = _score(trainer, data)
    outputs.claim_plain_models(data, claims)
    if scores:
        display.say(f"at the start  {scores_text(scores)}")

    kept = f"{options.output} holds the last good state"

    with noting_stops() as received:

        def on_step(progress: Progress) -> bool:
            nonlocal has_stepped
            has_stepped = True
            history.add_step(progress)
            display.show_step(history.epoch_loss, progress.batches)
            if progress.batch == progress.batches:
                display.show_epoch(history.epoch_loss, progress.held_out)
                outputs.after_epoch(progress.held_out)
            if progress.is_out_of_patience:
                display.say(f"Stopped early: no lower held-out loss for --patience {options.patience}")
                if unfinished.command:  # After a kill, the same command has nothing left to train.
                    history.unfinished = Unfinished(unfinished.command, progress.epoch)
            outputs.after_step()
            return bool(received or display.fault)

        try:
            with display:
                trainer.fit(
                    data.training,
                    epochs,
                    options.batch_size,
                    held_out=data.held_out,
                    patience=options.patience,
                    on_step=on_step,
                )
        except BaseException as fault:
            if not has_stepped and not isinstance(fault, DivergenceError):
                raise
            if isinstance(fault, DivergenceError) and not options.save_every:
                history.unfinished = Unfinished()  # The same command could only fail again.
            outputs.finish(is_shared=isinstance(fault, PoolGradError))
            if isinstance(fault, PoolGradError):
                raise type(fault)(f"{fault}. {kept}") from fault
            report("note", kept)
            raise
        if not (received or display.fault):
            history.unfinished = Unfinished()
        outputs.finish()
    if received:
        advice = "run the same command" if unfinished.command else f"train with {options.output}"
        display.say(f"Stopped. To go on from here, {advice}")
        return _SIGNALLED + received[0]
    if display.fault:
        raise FileError(f"cannot write the log: {display.fault.strerror}. {kept}")
    if options.keep_best and (best := history.best).contest:
        which = f"is epoch {best.epoch}" if best.epoch else "stays as it was, since no epoch did better"
        display.say(f"{options.keep_best} {which}, held-out loss {best.loss:.4g}")
    *first, last = [path for path in output_paths(options) if path != options.keep_best]
    display.say("Wrote " + " and ".join(filter(None, [", ".join(first), last])))
    return 0


def _begin(
    options: argparse.Namespace, ranks: Ranks, found: Unfinished, say: Callable[[str], None]
) -> tuple[Trainer, int, Unfinished]:
    """The trainer, the epochs that it has to go, and the note by which this command finds its own saves."""
    trainer = Trainer(
        options.output if found.last_epoch else options.model,
        options.optimizer,
        learning_rate=options.lr,
        seed=options.seed,
        threads=options.threads,
        communicator=ranks.communicator,
        providers=providers_of(options),
        **{name: getattr(options, name) for name in (*_OPTIMIZER_FLAGS, *_RECIPE_FLAGS)},
    )
    ended = Position.read(trainer.metadata).epochs
    if not found.last_epoch:
        last_epoch = ended + options.epochs if found.command else 0
        return trainer, options.epochs, Unfinished(found.command, last_epoch)
    say(f"Going on from {options.output}, with {ended} of {found.last_epoch} epochs done")
    return trainer, max(0, found.last_epoch - ended), found


def _score(trainer: Trainer, data: TrainingData) -> Scores | None:
    try:
        return None if data.held_out is None else trainer.evaluate(data.held_out)
    except DataError as fault:
        raise DataError(f"--held-out: {fault}") from fault
