"""What `graphdrop optimize` does: run the passes, write a draft, check it, and put it in place."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphdrop import passes, storage
from graphdrop.base.errors import import_extra
from graphdrop.cli import array_files, models, reports
from graphdrop.cli.proof import Settings, Verdict, compare_programs
from graphdrop.ir.program import Program
from graphdrop.rewrite.pipeline import Pipeline, Trace
from graphdrop.testing.closeness import MismatchError, NoEvidenceError, with_cause

if TYPE_CHECKING:
    from graphdrop.cli.file_proof import FileProof


@dataclass
class Job:
    model: Path
    output: Path
    fetch: list[str] | None
    keep_dropout: bool
    feed: Sequence[str]
    rtol: float | None
    atol: float | None
    why: Sequence[str]
    opset: int | None
    # Takes what there is to say before the check. Without it, only `report` is filled.
    echo: Callable[[str], None] | None
    report: dict[str, Any] = field(default_factory=dict)
    summary: str = ""
    is_dropout_only: bool = False

    def run(self) -> Verdict:
        """Raises AssertionError, with nothing written, if the check fails."""
        try:
            return self._run()
        except MismatchError as error:
            mismatch = error.with_traceback(None)  # Its frames hold the programs.
        raise self._blamed(mismatch)

    def _blamed(self, mismatch: MismatchError) -> AssertionError:
        """The error for the first pass after which the outputs are not the original's."""
        loaded, trace = self._traced_anew()
        for step in trace.steps:
            try:
                if step.after is not step.before:
                    self._compare(loaded, step.after)
            except MismatchError as error:
                return AssertionError(f"after {step.name}, {error}")
            except (ValueError, NoEvidenceError):  # Only ONNX Runtime could run it.
                return mismatch
        return with_cause(
            mismatch, "every pass keeps the outputs, so suspect the reading or writing"
        )

    def _run(self) -> Verdict:
        if not models.is_onnx(self.output):
            loaded = self._load()
            result = self._announced(self._traced(loaded))
            verdict = self._compare(loaded, result)
            storage.save(result, self.output)
            return verdict
        for library in ("onnx", "onnxruntime"):
            import_extra(library, extra="onnx")
        from graphdrop.cli.model_size import ModelSize

        with ExitStack() as stack:
            draft, proof = self._draft(stack)
            gc.collect()  # A session needs as much memory as the programs had.
            self.report["after"] = ModelSize.of_file(draft)._asdict()
            return proof.check(
                draft, self._compare_anew, lambda: self._traced_anew()[1].steps[0].after
            )

    def _draft(self, stack: ExitStack) -> tuple[Path, FileProof]:
        from graphdrop.cli.file_proof import FileProof
        from graphdrop.cli.model_size import ModelSize
        from graphdrop.onnx.exporter.files import drafted_model
        from graphdrop.onnx.exporter.model import to_model

        loaded, source = self._load(), self.model if models.is_onnx(self.model) else None
        trace = self._traced(loaded)
        written = to_model(trace.after, self.opset)
        if source:
            before, after = ModelSize.of_file(source), ModelSize.of_model(*written)
            self.report["before"] = before._asdict()
            is_plain = not (self.keep_dropout or self.fetch or self.opset is not None)
            if is_plain and after.exceeds(before):
                least = _without_dropout(trace)
                # A mask that is read takes more nodes than its Dropout did, whatever else is done.
                if after.exceeds(ModelSize.of_model(*(other := to_model(least.after, None)))):
                    self.is_dropout_only, trace, written = True, least, other
        self.report["dropout_only"] = self.is_dropout_only
        result = self._announced(trace)
        original = self._original(loaded, result)
        proof = FileProof(source, loaded, original, result, self._settings(original))
        return stack.enter_context(drafted_model(self.output, *written)), proof

    def _load(self) -> Program:
        program = models.read(self.model)
        is_checkpoint = models.is_checkpoint(program, self.model)
        if not self.fetch and is_checkpoint and reports.outputs_a_loss(program):
            likely = ", ".join(f"{x.name} ({x.type})" for x in reports.predictions(program))
            raise ValueError(
                f"the outputs of {self.model} include its training loss, so say what to compute "
                "with --fetch NAME. "
                + (f"Likely values: {likely}" if likely else "`show` lists the names")
            )
        return program

    def _traced(self, loaded: Program) -> Trace:
        trace = passes.trace_inference(loaded, self.fetch, self.keep_dropout)
        live = reports.count_live_dropouts(loaded)
        if self.keep_dropout:
            models.warn_if_no_dropout(trace.after, self.model)
        elif live and not models.is_checkpoint(loaded, self.model):
            reason = f"switching off {live} live dropout ops; see --keep-dropout"
            warnings.warn(reason, stacklevel=1)
        return trace

    def _announced(self, trace: Trace) -> Program:
        self.report["why"] = reasons = {name: trace.why(name) for name in self.why}
        if self.echo:
            self.echo("\n\n".join([str(trace), *reasons.values()]) + "\n")
            self.summary = reports.summarize(trace.after)
        else:
            self.report["passes"] = reports.describe_steps(trace)
        return trace.after

    def _original(self, loaded: Program, result: Program) -> Program:
        """In test mode, with the result's outputs. A file is fed even the inputs it ignores."""
        test = loaded.clone(for_test=True, keep_dropout=self.keep_dropout)
        outputs = test.fetches([y.name for y in result.outputs])
        ops = test.needed_ops(outputs)
        kept = {*test.needed_declarations(ops, outputs)}
        kept.update(test.inputs if models.is_onnx(self.model) else ())
        return test.extract(ops, [x for x in test.declarations if x in kept], outputs)

    def _settings(self, original: Program) -> Settings:
        return Settings(array_files.read_feed(self.feed, original), self.rtol, self.atol)

    def _compare(self, loaded: Program, result: Program) -> Verdict:
        original = self._original(loaded, result)
        return compare_programs(original, result, self._settings(original))

    def _traced_anew(self) -> tuple[Program, Trace]:
        with warnings.catch_warnings(action="ignore"):
            trace = self._traced(loaded := self._load())
        return loaded, _without_dropout(trace) if self.is_dropout_only else trace

    def _compare_anew(self) -> Verdict:
        loaded, trace = self._traced_anew()
        return self._compare(loaded, trace.after)


def _without_dropout(trace: Trace) -> Trace:
    """The trace of the test clone and `simplify_dropout` alone."""
    clone = trace.steps[0]
    rest = Pipeline([passes.simplify_dropout]).trace(clone.after)
    return Trace(trace.before, [clone, *rest.steps])
