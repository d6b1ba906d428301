"""A template's prologue and epilogue: the functors through which it reaches what is fused in.

A template is a header in `kernels/` that defines, in the namespace `lg::NAME`:

    template <class Io> void run(const Io io, u32 tile, char* smem);

All the threads of a block call it for one `tile`, and the blocks of a cluster for consecutive ones.
`smem` is `Io::SHARED_BYTES` of shared memory, aligned to `SMEM_ALIGNMENT`. A caller that uses
that again puts a barrier between. A template knows nothing else of the launch, so one kernel can
hold many. One that calls `io.wait()`, once and in all its threads, in place of `lg_grid_dep_wait`
can also prefetch in a persistent kernel.

The struct `Io` has its types and constants, and the functors as methods. It sees each operand in a
shape of its choosing:

    void NAME(idx a0, ..., T (&out)[W]) const;   // the W elements from position W * (last index)
    void store(idx a0, ..., T value) const;

where T is float32 for fp16/bf16. An operand that the template copies has an address instead:

    const T* NAME() const;                       // its buffer
    idx NAME(idx a0, ...) const;                 // an element's offset, linear in the indices
    idx NAME_pitch() const;                      // from one row to the next, if it has a `row_axis`

or, for TMA, a descriptor:

    const TensorMap* NAME_map() const;
    void prefetch_maps() const;                  // all of them
    void NAME(TmaTarget, idx a0, ...) const;     // starts to copy the box from this element on

Result number R may be an *output* instead. What its store reads (a bias, a residual) is then
fetched first, so that the template can have that under way while it computes:

    struct OutR;
    void fetch_early(OutR&, idx a0, ...) const;  // may come before lg_grid_dep_wait
    void fetch(OutR&, idx a0, ...) const;
    void store(const OutR&, idx a0, ..., const f32 (&result)[OutR::WIDTH]) const;
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from legato.backends.cuda.codegen.kernel import (
    SMEM_ALIGNMENT,
    Instance,
    KernelSpec,
    TensorMap,
    parameters,
)
from legato.backends.cuda.codegen.vectorize import VectorLoop
from legato.compiler.fusion.tasks import RESULT, Job, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType
from legato.loops import expr as ex
from legato.loops.expr import Expr, Substitution
from legato.loops.index import Index, Variable, iterate, reshape_index, stride, values_at
from legato.loops.nest import Store, is_dense_along
from legato.loops.printer import Writer, c_type, from_memory


class Io:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._methods = Writer()
        self._tensor_maps: list[TensorMap] = []

    @property
    def call(self) -> TemplateCall:
        assert isinstance(self.job.work, TemplateCall)
        return self.job.work

    def constants(self, **values: Size) -> None:
        for name, value in values.items():
            self._methods.line(f"static constexpr int {name} = {int(value)};")

    def sizes(self, *, output: int | None = None, **values: Size) -> None:
        """With `output` each function takes that output, so that others can have the same."""
        tag = "" if output is None else f"const Out{output}&"
        for name, value in values.items():
            text = self._methods.index(value)
            self._methods.line(f"LG_FN idx {name}({tag}) const {{ return {text}; }}")

    def scalar(self, name: str, value: float) -> None:
        text = self._methods.value(ex.literal(value, dtypes.float32))
        self._methods.line(f"LG_FN f32 {name}() const {{ return {text}; }}")

    def widening(self, name: str, dtype: DType) -> None:
        """The type `Name`, and `widen_name` from it to float32."""
        widened = f"lg_from_{c_type(dtype)}(x)" if dtypes.is_narrow(dtype) else "x"
        self.line(f"typedef {c_type(dtype)} {name.title()};")
        self.line(f"static LG_FN f32 widen_{name}({name.title()} x) {{ return {widened}; }}")

    def line(self, text: str) -> None:
        self._methods.line(text)

    def index(self, position: Size) -> str:
        """`position` as an expression for a `line`."""
        return self._methods.index(position)

    def is_invariant(self, operand: int) -> bool:
        """Whether no nearby launch writes the operand, so that it may be prefetched under PDL."""
        return self._invariant(self.call.loads[operand])

    def _invariant(self, root: Expr) -> bool:
        return all(
            x.op != "check" and (x.op != "load" or x.detail in self.job.invariant)
            for x in ex.walk([root])
        )

    def load(
        self,
        name: str,
        operand: int,
        shape: Shape,
        width: int = 1,
        view: Callable[[Index, Shape], Index] | None = None,
        *,
        widen: bool = True,
        output: int | None = None,
    ) -> None:
        """A functor over `shape`. `view` maps its index to the operand's; None reshapes.

        With `output` it takes that output first, so that each can have a functor of this name.
        """
        writer, own = self._methods, self.call.operands[operand].shape
        axes = _axes(shape)
        vector = VectorLoop(axes[-1], width, conditional=False)
        index = (*map(_position, axes[:-1]), vector.position)
        index = view(index, own) if view else reshape_index(index, shape, own)
        value = Substitution(values_at(own, index)).expr(self.call.loads[operand])
        value = ex.widen(value) if widen else value
        arguments = _arguments(axes, f"{c_type(value.dtype)} (&out)[{width}]")
        tag = "" if output is None else f"const Out{output}&, "
        signature = f"LG_FN void {name}({tag}{arguments}) const"
        with writer.block(signature), vector.each(writer, [value]):
            writer.line(f"out[elem] = {writer.value(value)};")

    def load_given(
        self,
        name: str,
        operand: int,
        shape: Shape,
        view: Callable[[Index, Shape], Index],
        given: Mapping[str, Expr | None],
    ) -> None:
        """A functor that returns an element, from the values of some loads that it is `given`.

        Each is named by a struct with its `Element`, and `NAME_source` of that has its address.
        """
        writer, own, axes = self._methods, self.call.operands[operand].shape, _axes(shape)
        change = Substitution(values_at(own, view(tuple(map(_position, axes)), own)))
        loads = {tag: change.expr(load) for tag, load in given.items() if load is not None}
        for tag, load in loads.items():
            with writer.block(f"LG_FN auto {name}_source({tag}, {_arguments(axes)}) const"):
                writer.line(f"return &{writer.element(load.detail, load.position)};")
        value = change.expr(self.call.loads[operand])
        arguments = _arguments(axes, *(f"{tag}::Element from_{tag}" for tag in given))
        with writer.block(f"LG_FN {c_type(value.dtype)} {name}({arguments}) const"):
            writer.known.update(
                {x: from_memory(f"from_{tag}", x.dtype) for tag, x in loads.items()}
            )
            writer.line(f"return {writer.value(value)};")

    def address(
        self, name: str, operand: int, shape: Shape | None = None, *, row_axis: int | None = None
    ) -> None:
        """The functors of an operand that is copied. `shape` may add axes of length 1."""
        writer, own = self._methods, self.call.operands[operand].shape
        load, axes = self.call.loads[operand], _axes(shape or own)
        positions = [axis.value for axis in axes if not dim.same(axis.extent, 1)]
        values = dict(zip(iterate(own, "i")[0], positions, strict=True))
        offset = writer.index(Substitution(values).index(load.position))
        writer.line(
            f"LG_FN const {c_type(load.dtype)}* {name}() const {{ return {load.detail.name}; }}"
        )
        writer.line(f"LG_FN idx {name}({_arguments(axes)}) const {{ return {offset}; }}")
        if row_axis is not None:
            at = (", ".join(str(row * (n == row_axis)) for n in range(len(axes))) for row in (1, 0))
            pitch = " - ".join(f"{name}({index})" for index in at)
            writer.line(f"LG_FN idx {name}_pitch() const {{ return {pitch}; }}")

    def tensor_map(
        self, name: str, operand: int, box: Sequence[Size], steps: Sequence[int] | None = None
    ) -> None:
        """The functors of an operand that TMA copies. None of its strides may be negative.

        `box` is what a copy spans of the last axes, with 128 bytes of the very last. Of those it
        takes every so many `steps`. Up to five axes may be in the box, or neither 1 nor broadcast.
        """
        type, load = self.call.operands[operand], self.call.loads[operand]
        axes, outside = _axes(type.shape), type.ndim - len(box)
        values = values_at(type.shape, tuple(map(_position, axes)))
        offset = Substitution(values).index(load.position)
        strides = {axis: step for axis in axes if (step := stride(offset, axis)) is not None}
        used = [*(a for a in axes[:outside] if not dim.same(strides[a], 0)), *axes[outside:]][::-1]
        ones, number = (1,) * (len(used) - len(box)), len(self._tensor_maps)
        self._tensor_maps.append(
            TensorMap(
                self.job.input_slots.index(load.detail),
                type.dtype.itemsize,
                Substitution(dict.fromkeys(axes, 0)).index(offset),
                tuple(axis.extent for axis in used),
                tuple(strides[axis] for axis in used[1:]),
                (*box[::-1], *ones),
                (*(steps or [1] * len(box))[::-1], *ones),
            )
        )
        at = ", ".join(f"(int){axis.name}" for axis in used)
        self.line(f"LG_FN const TensorMap* {name}_map() const {{ return map{number}; }}")
        with self._methods.block(f"LG_FN void {name}(TmaTarget to, {_arguments(axes)}) const"):
            self.line(f"const int at[] = {{{at}}};")
            self.line(f"lg_tma_load(to, map{number}, at);")

    def store(
        self,
        shape: Shape,
        *,
        name: str = "store",
        number: int = 0,
        width: int = 0,
        widen: bool = True,
    ) -> None:
        """The functor for a result reshaped to `shape`.

        With a `width` it takes an array of that many elements, and its last index counts in those.
        """
        writer, axes, dtype = self._methods, _axes(shape), self.call.results[number].dtype
        vector = VectorLoop(axes[-1], width or 1, conditional=False)
        scalar = ex.named(RESULT, dtypes.widened(dtype))
        given = scalar if widen else ex.cast(scalar, dtype)
        text = f"{RESULT}[{'elem' if width > 1 else 0}]" if width else RESULT
        each = Expr("named", given.dtype, position=vector.elem.value * (width > 1), detail=text)
        index = (*map(_position, axes[:-1]), vector.position if width else _position(axes[-1]))
        stores = self.stores_at(number, shape, index, {scalar: ex.widen(each), given: each})
        type = c_type(given.dtype)
        last = f"const {type} (&{RESULT})[{width}]" if width else f"{type} {RESULT}"
        with writer.block(f"LG_FN void {name}({_arguments(axes, last)}) const"):
            vector.store_all(writer, stores)

    def output(
        self,
        number: int,
        shape: Shape,
        width: int = 1,
        view: Callable[[Index, Shape], Index] | None = None,
        /,
        **constants: int,
    ) -> None:
        """The functors for a result over `shape`, whose last index counts in `width`s.

        `view` is as for `load`.
        """
        axes = _axes(shape)
        vector = VectorLoop(axes[-1], width, conditional=False)
        scalar = ex.named(RESULT, dtypes.float32)
        elem = f"{RESULT}[{'elem' if width > 1 else 0}]"
        each = Expr("named", scalar.dtype, position=vector.elem.value, detail=elem)
        index = (*map(_position, axes[:-1]), vector.position)
        if view:
            shape = self.call.results[number].shape
            index = view(index, shape)
        stores = self.stores_at(number, shape, index, {scalar: each})
        values = f"const f32 (&{RESULT})[{width}]"
        constants.setdefault("ACROSS", self.stores_across(number))
        self.output_functors(number, axes, vector, stores, values, **constants)

    def output_functors(
        self,
        number: int,
        axes: Sequence[Variable],
        vector: VectorLoop,
        stores: Sequence[Store],
        values: str,
        **constants: int,
    ) -> None:
        """Those of `output`, for any `stores` over `axes`. `values` declares what they take."""
        writer, out = self._methods, f"Out{number}"
        loads = (
            x
            for x in ex.walk(root for store in stores for root in store.roots)
            if x.op == "load" and all(y.op not in ("check", "named") for y in ex.walk([x]))
            if vector.elem not in x.variables or vector.packed(x.position, x.args[0])
        )
        fetched = {x: f"value{n}" for n, x in enumerate(loads)}
        wide = {x for x in fetched if vector.elem in x.variables}
        with writer.block(f"struct {out}", ";"):
            self.constants(WIDTH=vector.width, **constants)
            for x, name in fetched.items():
                writer.line(
                    f"{vector.pack_type(x.detail) if x in wide else c_type(x.dtype)} {name};"
                )
        for early, function in ((True, "fetch_early"), (False, "fetch")):
            with writer.block(f"LG_FN void {function}({out}& out, {_arguments(axes)}) const"):
                for x in (x for x in fetched if self._invariant(x) == early):
                    text = vector.load_pack(writer, x) if x in wide else writer.value(x)
                    writer.line(f"out.{fetched[x]} = {text};")
        arguments = _arguments(axes, values)
        with writer.block(f"LG_FN void store(const {out}& out, {arguments}) const"):
            for x, name in fetched.items():
                packed = from_memory(f"out.{name}.at[elem]", x.dtype)
                writer.known[x] = packed if x in wide else f"out.{name}"
            vector.store_all(writer, stores)

    def stores_at(
        self, number: int, shape: Shape, index: Index, named: Mapping[Expr, Expr] | None = None
    ) -> list[Store]:
        own = self.call.results[number].shape
        change = Substitution(values_at(own, reshape_index(index, shape, own)), named)
        return [store.changed(change) for store in self.call.stores[number]]

    def loads_across(self, operand: int) -> bool:
        """Whether the operand lies in memory with neighbouring rows, not columns, side by side."""
        loads = (x for x in ex.walk([self.call.loads[operand]]) if x.op == "load")
        return _across(self.call.operands[operand].shape, [x.position for x in loads])

    def stores_across(self, number: int = 0) -> bool:
        offsets = [store.offset for store in self.call.stores[number]]
        return _across(self.call.results[number].shape, offsets)

    def spec(
        self,
        name: str,
        blocks: Size,
        threads: int,
        *,
        header: str,
        cluster: int = 1,
        shared_bytes: int = 0,
        min_blocks_per_sm: int = 0,
        flops: Size = 0,
    ) -> KernelSpec:
        """The launch that gives each block one tile of the template `name`, from `header`."""
        self.constants(SHARED_BYTES=shared_bytes)
        self.line("LG_FN void wait() const { lg_grid_dep_wait(); }")
        maps = [f"map{n}" for n in range(len(self._tensor_maps))]
        if maps:
            prefetches = " ".join(f"lg_prefetch_tensor_map({map});" for map in maps)
            self.line(f"LG_FN void prefetch_maps() const {{ {prefetches} }}")
        arguments = parameters(self.job, self._methods)
        values = [*(field for _, field in arguments), *(f"&{map}" for map in maps)]
        arguments += [("const TensorMap*", map) for map in maps]
        fields = "".join(f"  {type} {field};\n" for type, field in arguments)
        instance = Instance(name, header, fields + self._methods.text())
        body = Writer()
        body.sizes = self._methods.sizes
        body.line(f"extern __shared__ __align__({SMEM_ALIGNMENT}) char smem[];")
        body.line(instance.call("Io", values, "blockIdx.x", "smem"))
        return KernelSpec(
            name,
            body,
            blocks,
            threads,
            preamble=instance.definition("Io"),
            cluster=cluster,
            shared_bytes=shared_bytes,
            min_blocks_per_sm=min_blocks_per_sm,
            flops=flops,
            instance=instance,
            tensor_maps=tuple(self._tensor_maps),
        )


def dtype_tag(dtype: DType) -> str:
    """Its struct in `common/dtypes.cuh`."""
    return c_type(dtype).upper()


def _across(shape: Shape, offsets: Iterable[Size]) -> bool:
    variables = iterate(shape, "i")[0]
    if len(variables) < 2 or dim.same(shape[-1], 1):
        return False
    row, column = variables[-2:]
    both = [offset for offset in offsets if {row, column} <= dim.variables(offset)]
    return sum(is_dense_along(offset, row) - is_dense_along(offset, column) for offset in both) > 0


def _axes(shape: Shape) -> list[Variable]:
    return [Variable(f"a{axis}", size) for axis, size in enumerate(shape)]


def _position(variable: Variable) -> Size:
    return 0 if dim.same(variable.extent, 1) else variable.value


def _arguments(axes: Iterable[Variable], *last: str) -> str:
    return ", ".join([*(f"idx {axis.name}" for axis in axes), *last])
