"""Renders a fused kernel as CUDA C, divided among threads as `threads.py` decides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from graphdrop import ops
from graphdrop.compiler.steps import WRITES, Instruction, Kernel, access_of, total_dtype
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cuda import scalars
from graphdrop.devices.cuda.calling import Call, Code, Writer
from graphdrop.devices.cuda.threads import Division, Sharing
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.sizes import Dim, Size, Sizes
from graphdrop.ir.types import BOOL, INT64, DType
from graphdrop.ops.primitives.reductions import identity_of

# Two ways to split a job into an item and a share of it, named for what neighbours differ in.
_BY_ITEM, _BY_SHARE = "job % items, share = job / items", "job / sharers, share = job % sharers"


class _Form(NamedTuple):
    code: Code
    # A number stands for the buffer in which teams leave that reduction's partial totals.
    buffers: list[Buffer | int]
    sizes: list[Size]


class FusedKernel:
    """A kernel's forms: with vectors or without, whole or in stages. Each is written on demand.

    Blocks cannot wait for each other. So where several teams share an item, each phase is a
    launch of its own, a stage, which starts from the partial totals that earlier ones left.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._wide = Division.widest(kernel)
        self._forms: dict[tuple[Division, int | None], _Form] = {}

    def calls(self, sizes: Sizes) -> list[Call]:
        body, phases = self._kernel.body, self._kernel.phases
        division = self._wide.at(sizes)
        sharing, items = division.sharing(sizes), sizes[division.items]
        partials = {
            i: Buffer("temporary", total_dtype(step), sharing.teams * items * division.lanes)
            for i, step in enumerate(body)
            if step.is_reduction
        }

        def call(stage: int | None, teams: int = 1) -> Call:
            if (division, stage) not in self._forms:
                self._forms[division, stage] = _Renderer(division, stage).render()
            code, buffers, dims = self._forms[division, stage]
            used = [b if isinstance(b, Buffer) else partials[b] for b in buffers]
            return Call(code, used, [*sizes.of(dims), *sharing], items * sharing.sharers * teams)

        if sharing.teams == 1:
            return [call(None)]
        calls = [call(stage, sharing.teams) for stage, phase in enumerate(phases) if phase.loop]
        return [*calls, call(len(phases) - 1)] if division.writes_once_per_item else calls


class _Renderer:
    def __init__(self, division: Division, stage: int | None) -> None:
        self.division, self.kernel, self.lanes = division, division.kernel, division.lanes
        self.stage = stage
        self.is_split = stage is not None and bool(self.kernel.phases[stage].loop)
        self.code = Writer()
        # The parameters' names, in the order of their first use.
        self.buffers: dict[Buffer | int, str] = {}
        self.sizes: dict[Size, str] = {}
        # Each instruction's value, as an expression that may mention `lane`.
        self.values: dict[int, str] = {}

    def render(self) -> _Form:
        code, division = self.code, self.division
        code.line(f"const i64 items = {self.integer(division.items)};")
        if division.has_teams:
            jobs = "items * teams" if self.is_split else "items"
            code.line("const Team team(sharers, spacing);")
            with code.block(f"EACH_JOB(first, 0, {jobs}, BLOCK / team.size)"):
                # A team past the end has no work, but must still meet the others at barriers.
                code.line(f"const bool is_live = first + team.number < {jobs};")
                code.line("const i64 job = is_live ? first + team.number : first;")
                self.job(_BY_ITEM if self.is_split else "job", "is_live && team.member == 0")
        elif division.overlap:
            with code.block("EACH_JOB(job, threadIdx.x, items * sharers, BLOCK)"):
                self.job(_BY_SHARE if division.overlap.is_dense else _BY_ITEM, "")
        else:
            with code.block("EACH_JOB(job, threadIdx.x, items, BLOCK)"):
                self.job("job", "")
        pointers = [self.pointer_parameter(buffer) for buffer in self.buffers]
        integers = [f"i64 {name}" for name in (*self.sizes.values(), *Sharing._fields)]
        return _Form(code.finish("fused", pointers + integers), [*self.buffers], [*self.sizes])

    def pointer_parameter(self, buffer: Buffer | int) -> str:
        if isinstance(buffer, int):
            dtype = total_dtype(self.kernel.body[buffer])
            return f"{scalars.type_name(dtype)}* {self.buffers[buffer]}"
        type, name = scalars.stored_type_name(buffer.dtype), self.buffers[buffer]
        if buffer in self.kernel.writes:
            return f"{type}* {name}"
        may_be_overwritten = buffer.kind == "temporary"  # An output may share its memory.
        return f"const {type}* {name if may_be_overwritten else f'__restrict__ {name}'}"

    # The loops.

    def job(self, split: str, is_writer: str) -> None:
        """An item, or a share of one. Of the threads on it, `is_writer` picks out one."""
        kernel, division = self.kernel, self.division
        self.code.line(f"const i64 item = {split};")
        axes = division.axes(serial=False)
        self.unravel("place", "item", {axis: self.integer(division.steps(axis)) for axis in axes})
        for number, (before, loop) in enumerate(kernel.phases):
            self.once(before, is_writer)
            folds = [i for i in loop if kernel.body[i].is_reduction]
            for i in (i for i in loop if kernel.body[i].is_fold):
                self.start_fold(i)
            if self.stage not in (None, number):
                self.fold_partials(folds)
            elif loop and division.overlap:
                self.owners_loop(loop, *division.overlap[:2])
            elif loop:
                self.serial_loop(loop)
            for i in folds:
                self.end_fold(i)
            if self.stage == number:
                for i in folds:
                    store = f"{self.partial(i, 'share')} = {self.total(i)};"
                    self.each_lane(f"if ({is_writer}) {store}", self.has_lanes(i))
                return

    def once(self, numbers: Sequence[int], is_writer: str) -> None:
        kernel = self.kernel
        writes = [i for i in numbers if kernel.body[i].function in WRITES]
        self.instructions([i for i in numbers if i not in writes])
        if writes and self.division.has_teams:
            self.code.line("__syncthreads();")  # Every member has read what they may replace.
        with self.code.block(f"if ({is_writer})") if writes and is_writer else nullcontext():
            self.instructions(writes)

    def serial_loop(self, loop: Sequence[int]) -> None:
        kernel, division = self.kernel, self.division
        extents = {axis: self.integer(division.steps(axis)) for axis in division.axes(serial=True)}
        if kernel.limit is not None:
            limit = kernel.limit // self.lanes if division.lane_axis == 1 else kernel.limit
            extents[1] = f"min({extents[1]}, {self.integer(limit)} - i0 * {extents[1]})"
        turns = " * ".join(extents.values()) or "1"
        first, stride = "0", "1"
        if division.has_teams:
            first, stride, turns = "team.member", "team.size", f"is_live * {turns}"
        if self.is_split:
            first, stride = f"share * {stride} + {first}", f"{stride} * teams"
        with self.code.block(f"for (i64 turn = {first}; turn < {turns}; turn += {stride})"):
            self.unravel("moment", "turn", extents)
            self.instructions(loop)

    def owners_loop(self, loop: Sequence[int], first: int, second: int) -> None:
        """Visit each (i, j) at which `i * first + j * second` is `share`."""
        axes = self.division.axes(serial=True)
        rows, columns, *_ = [self.integer(self.kernel.shape[axis]) for axis in axes] + ["1LL"]
        self.code.line(f"const i64 beyond = share - ({rows} - 1) * {first};")
        self.code.line(f"const i64 least = beyond > 0 ? (beyond + {second - 1}) / {second} : 0;")
        residue = f"share % {first} * {pow(second, -1, first)} + {first} - least % {first}"
        start = f"least + ({residue}) % {first}"
        is_inside = f"j < {columns} && j * {second} <= share"
        with self.code.block(f"for (i64 j = {start}; {is_inside}; j += {first})"):
            for axis, at in zip(axes, [f"(share - j * {second}) / {first}", "j"], strict=False):
                self.code.line(f"const i64 i{axis} = {at};")
            self.instructions(loop)

    def unravel(self, name: str, number: str, extents: Mapping[int, str]) -> None:
        """Define the position on each axis of `extents` from its row-major `number`."""
        if extents:
            self.code.line(f"i64 {name} = {number};")
        for depth, (axis, extent) in reversed(list(enumerate(extents.items()))):
            width = f" * {self.lanes}" if axis == self.division.lane_axis and self.lanes > 1 else ""
            step = f"{name} % {extent}" if depth else name
            self.code.line(f"const i64 i{axis} = {step}{width};")
            if depth:
                self.code.line(f"{name} /= {extent};")

    # Reductions: each member folds its own turns, and then the team combines them.

    def start_fold(self, i: int) -> None:
        step = self.kernel.body[i]
        dtype = total_dtype(step)
        identity = scalars.literal(identity_of(step.combiner, dtype), dtype)
        self.define(f"total{i}", dtype, identity, self.has_lanes(i))

    def fold(self, i: int, value: str) -> str:
        step, total = self.kernel.body[i], self.total(i)
        folded = scalars.apply(step.combiner, total_dtype(step), total, value)
        return f"{total} = {folded};"

    def fold_partials(self, folds: Sequence[int]) -> None:
        for i in folds:
            with self.code.block("for (i64 part = team.member; part < teams; part += team.size)"):
                self.each_lane(self.fold(i, self.partial(i, "part")), self.has_lanes(i))

    def end_fold(self, i: int) -> None:
        step, total, laned = self.kernel.body[i], self.total(i), self.has_lanes(i)
        dtype = total_dtype(step)
        if self.division.has_teams:
            with self.code.block(
                "for (int d = team.spacing; d < team.spacing * team.size; d *= 2)"
            ):
                other = self.define("other", dtype, f"team.exchange({total}, d)", laned)
                self.each_lane(self.fold(i, other), laned)
        result = scalars.cast(total, dtype, step.dtype)
        self.values[i] = self.define(f"v{i}", step.dtype, result, laned)

    def total(self, i: int) -> str:
        return f"total{i}[lane]" if self.has_lanes(i) else f"total{i}"

    def partial(self, i: int, share: str) -> str:
        job = f"{share} * items + item"
        element = f"({job}) * {self.lanes} + lane" if self.has_lanes(i) else job
        return f"{self.pointer(i)}[{element}]"

    # Single instructions.

    def instructions(self, numbers: Sequence[int]) -> None:
        for i in numbers:
            step = self.kernel.body[i]
            inputs = [self.values[argument] for argument in step.arguments]
            if step.is_reduction:
                takes_lanes = self.has_lanes(i) or self.division.lane_axis in self.kernel.serial
                value = scalars.cast(inputs[0], step.dtype, total_dtype(step))
                self.each_lane(self.fold(i, value), takes_lanes)
            elif step.is_scan:
                self.each_lane(self.fold(i, inputs[0]), self.has_lanes(i))
                self.values[i] = self.total(i)
            elif step.function in WRITES:
                self.write(i, inputs[0])
            elif step.function == "load":
                self.values[i] = self.read(i)
            elif step.function == "literal":
                self.values[i] = scalars.literal(step.value, step.dtype)
            else:
                value = self.expression(step, inputs)
                self.values[i] = self.define(f"v{i}", step.dtype, value, self.has_lanes(i))

    def expression(self, step: Instruction, inputs: Sequence[str]) -> str:
        if step.function == "index":
            return self.element(step)
        assert isinstance(step.function, Primitive)
        if step.function is ops.cast:
            return scalars.cast(inputs[0], self.kernel.body[step.arguments[0]].dtype, step.dtype)
        return scalars.apply(step.function, step.dtype, *inputs)

    def read(self, i: int) -> str:
        step, name = self.kernel.body[i], f"v{i}"
        buffer = access_of(step).buffer
        pointer, element = self.pointer(buffer), self.element(step)
        if self.is_vector(step):
            first = self.element(step, of_first_lane=True)
            if not buffer.is_packed:
                self.code.line(f"const auto {name} = lanes_at<{self.lanes}>({pointer} + {first});")
                return f"bool({name}.at[lane])" if step.dtype == BOOL else f"{name}.at[lane]"
            self.code.line(f"const u32 {name} = {pointer}[({first}) >> 3] >> (({first}) & 7);")
            return f"bool({name} >> lane & 1)"
        value = f"{pointer}[{element}]"
        if buffer.is_packed:
            value = f"{pointer}[({element}) >> 3] >> (({element}) & 7) & 1"
        return self.define(name, step.dtype, value, self.has_lanes(i))

    def write(self, i: int, value: str) -> None:
        step = self.kernel.body[i]
        if step.function == "accumulate":
            value = scalars.apply(step.combiner, step.dtype, self.read(i), value)
        pointer = self.pointer(access_of(step).buffer)
        if not self.is_vector(step):
            self.each_lane(f"{pointer}[{self.element(step)}] = {value};", self.has_lanes(i))
            return
        self.code.line(f"Lanes<{scalars.stored_type_name(step.dtype)}, {self.lanes}> out{i};")
        self.each_lane(f"out{i}.at[lane] = {value};", True)
        first = self.element(step, of_first_lane=True)
        self.code.line(f"lanes_at<{self.lanes}>({pointer} + {first}) = out{i};")

    def element(self, step: Instruction, of_first_lane: bool = False) -> str:
        access = access_of(step)
        positions = [f"i{axis}" for axis in range(len(access.strides))]
        if self.lanes > 1 and self.division.lane_axis is not None and not of_first_lane:
            positions[self.division.lane_axis] = f"(i{self.division.lane_axis} + lane)"
        moves = list(zip(positions, access.strides, strict=True))
        if access.step is not None:
            moves.append((f"i64({self.values[step.arguments[-1]]})", access.step))
        terms = [at if by == 1 else f"{at} * {self.integer(by)}" for at, by in moves if by != 0]
        terms += [self.integer(access.offset)] if access.offset != 0 else []
        return " + ".join(terms) or "0"

    # Lanes, names and parameters.

    def has_lanes(self, i: int) -> bool:
        return self.lanes > 1 and self.division.lane_axis in self.kernel.varies[i]

    def is_vector(self, step: Instruction) -> bool:
        return self.lanes > 1 and self.division.is_run(step)

    def define(self, name: str, dtype: DType, value: str, has_lanes: bool) -> str:
        if not has_lanes:
            self.code.line(f"{scalars.type_name(dtype)} {name} = {value};")
            return name
        self.code.line(f"{scalars.type_name(dtype)} {name}[{self.lanes}];")
        self.each_lane(f"{name}[lane] = {value};", True)
        return f"{name}[lane]"

    def each_lane(self, statement: str, has_lanes: bool) -> None:
        is_loop = has_lanes and self.lanes > 1
        self.code.line(f"EACH_LANE({self.lanes}) {statement}" if is_loop else statement)

    def pointer(self, buffer: Buffer | int) -> str:
        return self.buffers.setdefault(buffer, f"b{len(self.buffers)}")

    def integer(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return scalars.literal(dim, INT64)
        return self.sizes.setdefault(dim, f"n{len(self.sizes)}")
