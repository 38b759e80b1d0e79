"""The `brainharmony` command."""

import argparse
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import fluximport as fx
from brainharmony.data.scans import WINDOWS
from brainharmony.data.volumes import Orientation
from brainharmony.messages import LOGGER, printable
from brainharmony.study.embed import embed
from brainharmony.study.metrics import Scores
from brainharmony.study.predict import predict
from brainharmony.study.targets import Task

_Add = Callable[..., object]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = vars(_parser().parse_args(argv))
    try:
        with _plain_messages():
            options.pop("run")(options)
    except (fx.FluxImportError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _embed(options: dict[str, Any]) -> None:
    for name in ("filters", "t1_filters"):
        options[name] = _by_entity(options[name] or [])
    for scan, output in embed(**options, progress=True).items():
        print(printable(f"{scan} -> {output}"))


def _finetune(options: dict[str, Any]) -> None:
    # Only this command waits for optax and Orbax to load.
    from brainharmony.study.finetune import finetune

    def report(step: int, loss: float) -> None:
        print(f"step {step}/{options['steps']}  loss {loss:.6f}", flush=True)

    if scores := finetune(**options, report=report):
        _print_scores(scores)
        print(printable(f"wrote classifier.safetensors, predictions.tsv and study.json in {options['out']}"))
    else:
        print("paused; the same command without --stop-after resumes")


def _predict(options: dict[str, Any]) -> None:
    if scores := predict(**options):
        _print_scores(scores)
    print(printable(f"wrote {options['out']}"))


def _print_scores(scores: Scores) -> None:
    if "best_step" in scores:
        print(f"kept step {scores['best_step']}, which did best on the validation subjects")
    titles = {"accuracy": "accuracy", "f1": "F1", "auc": "AUC", "mae": "MAE", "correlation": "correlation"}
    shown = {title: scores[name] for name, title in titles.items() if name in scores}
    line = ", ".join(f"{title} n/a" if value is None else f"{title} {value:.3f}" for title, value in shown.items())
    positive = f" (F1 of the class {scores['positive_class']!r})" if "positive_class" in scores else ""
    print(printable(f"{scores['subjects']} held-out subjects: {line}{positive}"))


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar replaces `sys.stderr` while it is shown.
        print(f"note: {record.getMessage()}", file=sys.stderr)


@contextmanager
def _plain_messages() -> Iterator[None]:
    LOGGER.addHandler(handler := _NoteHandler())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: print(printable(f"warning: {message}"), file=sys.stderr)
            yield
    finally:
        LOGGER.removeHandler(handler)


def _entity(text: str) -> tuple[str, str]:
    key, separator, values = text.partition("=")
    if not key or not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is no BIDS entity and value, such as task=rest")
    return key, values


def _by_entity(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    filters: dict[str, list[str]] = {}
    for key, values in pairs:
        filters.setdefault(key, []).extend(values.split(","))
    return filters


def _whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _rate(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="brainharmony", description="The Brain-Harmony models, in Flax.")
    commands = parser.add_subparsers(required=True, title="commands")

    def command(name: str, run: Callable[[dict[str, Any]], None], about: str) -> _Add:
        subparser = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        subparser.set_defaults(run=run)
        return subparser.add_argument

    _embed_arguments(command("embed", _embed, "embed fMRI scans and T1 volumes, each into a safetensors file"))
    _finetune_arguments(command("finetune", _finetune, "train a classifier, and score it on held-out subjects"))
    _predict_arguments(command("predict", _predict, "write each subject's predicted class or quantity"))
    return parser


def _embed_arguments(add: _Add) -> None:
    add("checkpoint", metavar="CHECKPOINT", help="an fMRI checkpoint, such as harmonix-f/model.pth")
    add("scans", metavar="SCAN", nargs="+", help="a BIDS folder, a table of regions by time, .ptseries.nii or a T1")
    add("--tr", type=float, metavar="SECONDS", help="the repetition time, where no sidecar or header states it")
    add("--out", required=True, metavar="DIR", help="the folder to write to")
    add("--gradients", metavar="FILE", help="the gradient table, for geometric positions")
    add("--eigenmodes", metavar="FILE", help="the eigenmode table, for geometric positions")
    add("--part", choices=["target", "online"], default="target", help="which encoder (default: target)")
    add("--heads", type=_positive, metavar="N", help="attention heads (default: as saved, or width / 64)")
    add("--windows", type=_positive, default=WINDOWS, metavar="N", help="windows to pad to (default: %(default)s)")
    add("--regions", type=_positive, metavar="N", help="the region count, where no table or checkpoint gives it")
    add("--rows", choices=["regions", "time"], help="what a table's rows are; a square table needs it")
    _compute_arguments(add)
    add("--t1-checkpoint", metavar="FILE", help="the T1 encoder, such as harmonix-s/model.pth")
    add("--scale", metavar="HOW", help="cohort (the authors'), a saved .npz of that, zscore, robust or none")
    add("--mask-missing", action="store_true", help="leave out regions that are all n/a, zero or constant")
    add("--table", metavar="FILE", help="also write a .tsv or .csv of features, with a row for each subject in DIR")
    entity = {"action": "append", "type": _entity, "metavar": "KEY=VALUE"}
    add("--filter", dest="filters", **entity, help="take only such series, as in task=rest; task=a,b pools two")
    add("--t1-filter", dest="t1_filters", **entity, help="take only such T1 volumes, as in run=1")
    add("--atlas", metavar="FILE", help="the atlas's dseg.tsv, to pick and order regions by (default: the dataset's)")
    add("--crop", action="store_true", help="keep only the start of a scan that is too long")
    add("--interpolate", action="store_true", help="fill in censored volumes")
    add("--orientation", choices=get_args(Orientation), help="of T1 volumes (default: LAS at the released size)")


def _finetune_arguments(add: _Add) -> None:
    add("harmonizer", metavar="HARMONIZER", help="the harmonizer's checkpoint")
    _study_arguments(add, needs_labels=True)
    add("--out", required=True, metavar="DIR", help="the folder to write to, and to resume from")
    add("--folds", type=_positive, default=5, metavar="N", help="parts to split subjects into (default: %(default)s)")
    add("--fold", type=_positive, default=1, metavar="N", help="the part to hold out (default: %(default)s)")
    add("--steps", type=_positive, default=1000, metavar="N", help="the length of the run (default: %(default)s)")
    add("--batch-size", type=_positive, default=8, metavar="N", help="over all devices (default: %(default)s)")
    add("--learning-rate", type=_rate, default=5e-4, metavar="RATE", help="at its peak (default: %(default)s)")
    add("--seed", type=_whole, default=0, metavar="N", help="of the split and the training (default: %(default)s)")
    add("--save-every", type=_positive, default=100, metavar="STEPS", help="default: %(default)s")
    add("--stop-after", type=_positive, metavar="STEPS", help="pause here; the same command without it resumes")
    add("--group", metavar="COLUMN", help="a column, such as family or site, whose subjects stay in one fold")
    add("--split", metavar="COLUMN", help="a column of train, validation and test, instead of folds")
    add("--no-validation", action="store_true", help="train on the validation subjects too, and keep the last step")


def _predict_arguments(add: _Add) -> None:
    add("classifier", metavar="CLASSIFIER", help="a fine-tuned classifier, such as DIR/classifier.safetensors")
    _study_arguments(add, needs_labels=False)
    add("--out", required=True, metavar="FILE", help="the .tsv or .csv to write")
    add("--new-subjects", action="store_true", help="score namesakes and group members of training subjects too")


def _study_arguments(add: _Add, *, needs_labels: bool) -> None:
    add("embeddings", metavar="EMBEDDINGS", help="the folder that `embed` wrote")
    add("--participants", required=needs_labels, metavar="FILE", help="a participants.tsv")
    add("--label", required=needs_labels, metavar="COLUMN", help="its column of classes or of numbers")
    add("--task", choices=get_args(Task), help="default: as the labels or the classifier show")
    add("--assume-alike", action="store_true", help="use embeddings that differ in kind, or record no checkpoint")
    add("--heads", type=_positive, metavar="N", help="attention heads (default: as saved, or width / 64)")
    _compute_arguments(add)


def _compute_arguments(add: _Add) -> None:
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in (default: float32)")
    add("--precision", choices=["default", "high", "highest"], help="highest is full float32 on a GPU or TPU")
