"""The `graphdrop` command. It exits with 1 for a difference or a failed check, 2 for an error."""

import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import graphdrop
from graphdrop import passes
from graphdrop.cli import array_files, models, reports
from graphdrop.cli.optimizing import Job
from graphdrop.inspection.diffing import diff as compare
from graphdrop.inspection.drawing import DEPTH
from graphdrop.ir.printing import format_program
from graphdrop.runtime.executor import Executor
from graphdrop.testing.closeness import NoEvidenceError
from graphdrop.testing.size_search import NoFeedError
from graphdrop.uncertainty.monte_carlo import mc_predict

# Plain help starts faster than rich's, and can be piped.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_FEED_HELP = (
    "an .npz file of arrays named as the inputs, NAME=FILE.npy, or FILE.npy for a sole input"
)

Model = Annotated[Path, Argument(help="A saved program, or an .onnx file.", metavar="MODEL")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead.")]
KeepDropout = Annotated[
    bool, Option("--keep-dropout", help="Make every dropout live, for Monte Carlo prediction.")
]
Fetch = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Compute this value in place of the outputs. May be repeated."),
]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    with warnings.catch_warnings():
        warnings.filterwarnings("always", module=r"graphdrop\.cli\.")
        warnings.showwarning = lambda message, *_, **__: _complain("warning", str(message))
        try:
            sys.exit(app(arguments, prog_name="graphdrop", standalone_mode=False) or 0)
        except typer.TyperException as error:
            _complain("error", f"{error.format_message()} See --help.")
        except OSError as error:
            is_plain = error.filename is None
            _complain("error", str(error) if is_plain else f"{error.filename}: {error.strerror}")
        except (ValueError, TypeError, ImportError, RuntimeError, MemoryError) as error:
            _complain("error", str(error) or type(error).__name__)
    sys.exit(2)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Inspect, optimize and run models: graphdrop's own files, and ONNX files alike.

    The exit code is 1 for a difference or a failed check, and 2 for an error.
    """
    if version or context.invoked_subcommand is None:
        typer.echo(f"graphdrop {graphdrop.__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


@app.command()
def show(
    model: Model,
    summary: Annotated[bool, Option("--summary", help="Leave out the list of ops.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the ops, shapes, parameters and dropouts."""
    program = models.read(model)
    if as_json:
        return _print_json(reports.describe(program))
    if not summary:
        header, body = format_program(program, arrays={}).split("\n", 1)
        typer.echo(f"{body}\n" if models.is_onnx(model) else f"{header}\n{body}\n")
    typer.echo(reports.summarize(program))


@app.command()
def optimize(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", help="Where to write it: as ONNX if it ends in .onnx.")
    ],
    fetch: Fetch = None,
    keep_dropout: KeepDropout = False,
    feed: Annotated[
        list[str] | None,
        Option(metavar="FILE", help=f"Check on {_FEED_HELP}. Other inputs are made up."),
    ] = None,
    rtol: Annotated[float | None, Option(help="The check's relative tolerance.")] = None,
    atol: Annotated[float | None, Option(help="The check's absolute tolerance.")] = None,
    why: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Say why this value, or type of op, is still there."),
    ] = None,
    opset: Annotated[
        int | None, Option(help="The opset of an ONNX result. By default the source's, or 18.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a model into an inference model with no dropout.

    It prints what each pass changed, and writes the result only if its outputs match those of
    the original in test mode. An ONNX result is checked in ONNX Runtime.
    """
    _check_destination(output, model, *(models.data_files(model) if output.exists() else ()))
    echo = None if as_json else typer.echo
    job = Job(model, output, fetch, keep_dropout, feed or (), rtol, atol, why or (), opset, echo)
    try:
        verdict = job.run()
    except (NoFeedError, NoEvidenceError) as error:
        reason = str(error).replace("pass a feed", "pass --feed")
        reason += " on those tried; pass --feed" * isinstance(error, NoEvidenceError)
        raise ValueError(f"{output} was not written, as its check needs inputs: {reason}") from None
    except AssertionError as error:
        _complain("error", f"the check failed, so {output} was not written: {error}")
        raise typer.Exit(1) from None
    if as_json:
        return _print_json({**job.report, "check": verdict._asdict(), "output": str(output)})
    typer.echo("\n".join([job.summary, *reports.size_lines(job.report), "", *verdict.proved]))
    for sentence in verdict.unproved:
        typer.echo(f"Not proved: {sentence}")
    typer.echo(f"Wrote {output}")


@app.command()
def diff(
    before: Annotated[Path, Argument(help="The first model.", metavar="BEFORE")],
    after: Annotated[Path, Argument(help="The second.", metavar="AFTER")],
    as_json: AsJson = False,
) -> None:
    """Compare two models' graphs and weights. Exits with 1 if they differ."""
    difference = compare(models.read(before), models.read(after))
    # An ONNX file has no mode or seed of its own.
    report = reports.describe_diff(
        difference, not (models.is_onnx(before) or models.is_onnx(after))
    )
    if as_json:
        _print_json(report)
    else:
        for line in reports.diff_lines(difference, report):
            typer.secho(line, fg={"- ": "red", "+ ": "green"}.get(line[:2]))
    raise typer.Exit(0 if report["same"] else 1)


@app.command()
def draw(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="A .svg, .png or .pdf file.")],
    after: Annotated[
        Path | None,
        Argument(
            help="A second model, to draw beside it with the changes marked.", metavar="AFTER"
        ),
    ] = None,
    around: Annotated[
        str | None, Option(help="Draw only the ops near this value.", metavar="NAME")
    ] = None,
    depth: Annotated[int, Option(help="How many ops before and after it.", min=1)] = DEPTH,
    whole: Annotated[
        bool, Option("--whole", help="Draw every op, also of repeated and unchanged blocks.")
    ] = False,
) -> None:
    """Draw a model, or the difference between two."""
    shown = compare(models.read(model), models.read(after)) if after else models.read(model)
    shown.draw(output, around, depth, whole=whole)


@app.command()
def run(
    model: Model,
    feeds: Annotated[
        list[str] | None, Argument(help=f"Each is {_FEED_HELP}.", metavar="FEED...")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="An .npz file, or .npy for one output. Else they print."),
    ] = None,
    fetch: Fetch = None,
    keep_dropout: KeepDropout = False,
    samples: Annotated[
        int | None,
        Option(min=1, help="Draw this many Monte Carlo samples, and give their mean and spread."),
    ] = None,
    seed: Annotated[int | None, Option(help="Draw the masks from this seed.")] = None,
    device: Annotated[str, Option(help='"cpu" or "gpu".')] = "cpu",
    jit: Annotated[bool, Option(help="Compile the model, or run it node by node.")] = True,
    as_json: AsJson = False,
) -> None:
    """Run a model on arrays from files.

    A training checkpoint runs in test mode. Any other model runs as it was saved.
    """
    program = models.read(model)
    names = [y.name for y in program.fetches(fetch)]
    if output:
        _check_destination(output, model, *array_files.paths_in(feeds or (), program))
        array_files.check_destination(output, names)
    if keep_dropout or models.is_checkpoint(program, model):
        program = program.clone(for_test=True, keep_dropout=keep_dropout)
    program = passes.prune(program, names)
    if keep_dropout:
        models.warn_if_no_dropout(program, model)
    program.seed = program.seed if seed is None else seed
    feed = array_files.read_feed(feeds or (), program)
    executor = Executor(device, jit)
    if samples is None:
        results = dict(zip(names, executor.run(program, feed), strict=True))
    else:
        drawn = {name: mc_predict(executor, program, feed, name, samples) for name in names}
        results = {name: each.samples for name, each in drawn.items() if output}
        for name, each in drawn.items() if not output or output.suffix.lower() == ".npz" else ():
            results |= {f"{name}.mean": each.mean, f"{name}.std": each.std}
    if output:
        array_files.write(output, results)
    if as_json:
        _print_json(reports.describe_arrays(results, with_values=not output))
    else:
        typer.echo(reports.list_arrays(results, with_values=not output))


def _check_destination(output: Path, *sources: Path) -> None:
    """Before the work, so that a slip costs neither the time nor the original."""
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise ValueError(f"{output} is also read by this command; write to another file")
    if not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir():
        raise ValueError(f"cannot write {output}: it is a folder")


def _print_json(report: Any) -> None:
    typer.echo(json.dumps(report, indent=2))


def _complain(kind: str, message: str) -> None:
    line = ""
    for part in filter(None, map(str.strip, message.splitlines())):
        line += (" " if line.endswith(tuple(":;,.")) else "; " * bool(line)) + part
    typer.echo(f"graphdrop: {kind}: {line}", err=True)
