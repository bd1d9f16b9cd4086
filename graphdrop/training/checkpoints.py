"""`fit`'s checkpoint file: taking up from it, and replacing it only by a better one."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from graphdrop.base.files import PathLike
from graphdrop.ir.program import Program
from graphdrop.storage import extras, load
from graphdrop.training.fingerprints import fingerprints


def open_checkpoint(path: PathLike, program: Program, resume: bool) -> None:
    """Resume from `path` if asked to, and refuse now whatever would go wrong on writing it."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: {target.parent} is read-only")
    if not target.exists():
        return
    saved = load(path)
    ours, theirs = _stored_types(program), _stored_types(saved)
    if differences := sorted(ours ^ theirs):
        owner = "this program" if differences[0] in ours else "the file"
        raise FileExistsError(f"{path} holds another model: only {owner} has {differences[0]}")
    (checksums,) = extras(saved.state).files.values()
    is_own = any(checksums[0] in known for known in extras(program.state).files.values())
    own_parts, saved_parts = fingerprints(program), fingerprints(saved)
    if resume or is_own:
        del own_parts["learning rate"]
    for part, fingerprint in own_parts.items():
        if fingerprint != saved_parts[part]:
            raise FileExistsError(
                f"{path} holds another model, which differs in its {part}. To go on with that "
                "one, fit graphdrop.load(path). To train this one, choose another path; "
                "program.state.update(graphdrop.load(path).state) starts it from those weights"
            )
    if resume:
        program.seed, extras(program.state).notes = saved.seed, extras(saved.state).notes
        program.state.restore(saved.state.snapshot())
    elif (
        saved.seed != program.seed
        or saved.state.iteration > program.state.iteration
        or not (is_own or _has_same_arrays(program, saved))
    ):
        raise FileExistsError(
            f"{path} holds {saved.state.iteration} steps of another run, which this one would "
            "overwrite; pass resume=True to go on from there, or choose another path"
        )
    extras(program.state).files |= extras(saved.state).files


def trained_names(program: Program) -> list[str]:
    """The state that a step changes."""
    return [x.name for op in program.ops for x in op.writes]


def first_not_finite(program: Program) -> str | None:
    state = program.state
    return next((n for n in trained_names(program) if not np.isfinite(state[n]).all()), None)


def _has_same_arrays(program: Program, saved: Program) -> bool:
    return all(array.tobytes() == program.state[n].tobytes() for n, array in saved.state.items())


def _stored_types(program: Program) -> set[str]:
    return {f"{x.name}: {x.type}" for x in program.declarations if x.is_stored}
