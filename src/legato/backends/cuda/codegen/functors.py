"""The load and store functors through which a template reaches what is fused into it.

They are the methods of a struct `Io`. A template sees each operand in a shape of its choosing:

    void NAME(idx a0, ..., T (&out)[W]) const;   // the W elements from position W * (last index)
    void store(idx a0, ..., T value) const;

where T is float32 for a half type.
"""

from collections.abc import Callable, Iterable, Sequence
from importlib import resources

from legato.backends.cuda.codegen.kernel import Draft, parameters
from legato.backends.cuda.codegen.lanes import Lanes
from legato.compiler.tasks import RESULT, Job, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.loops import expr as ex
from legato.loops.expr import Substitution
from legato.loops.index import Index, Variable, iterate, reshape_index
from legato.loops.nest import Nest, is_dense_along
from legato.loops.printer import Writer, c_type


class Io:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.work, TemplateCall)
        self.job = job
        self.call = job.work
        self._methods = Writer()

    def constants(self, **values: int) -> None:
        for name, value in values.items():
            self._methods.line(f"static constexpr int {name} = {int(value)};")

    def sizes(self, **values: Size) -> None:
        for name, value in values.items():
            text = self._methods.index(value)
            self._methods.line(f"LG_FN idx {name}() const {{ return {text}; }}")

    def scalar(self, name: str, value: float) -> None:
        text = self._methods.value(ex.literal(value, dtypes.float32))
        self._methods.line(f"LG_FN f32 {name}() const {{ return {text}; }}")

    def line(self, text: str) -> None:
        self._methods.line(text)

    def is_stable(self, operand: int) -> bool:
        """Whether the operand may be loaded before `lg_wait`."""
        needs = ex.walk([self.call.loads[operand]])
        return all(
            x.op != "check" and (x.op != "load" or x.detail in self.job.stable) for x in needs
        )

    def load(
        self,
        name: str,
        operand: int,
        shape: Shape,
        width: int = 1,
        view: Callable[[Index, Shape], Index] | None = None,
    ) -> None:
        """A functor over `shape`. `view` maps its index to the operand's; None reshapes."""
        writer, own = self._methods, self.call.operands[operand].shape
        axes = _axes(shape)
        lanes = Lanes(axes[-1], width, conditional=False)
        index = (*map(_position, axes[:-1]), lanes.position)
        index = view(index, own) if view else reshape_index(index, shape, own)
        value = ex.widen(Substitution(_assign(own, index)).expr(self.call.loads[operand]))
        arguments = _arguments(axes, f"{c_type(value.dtype)} (&out)[{width}]")
        with writer.block(f"LG_FN void {name}({arguments}) const"), lanes.each(writer, [value]):
            writer.line(f"out[lane] = {writer.value(value)};")

    def store(self, shape: Shape) -> None:
        """The functor for the result reshaped to `shape`."""
        writer, result, axes = self._methods, self.call.result, _axes(shape)
        values = _assign(
            result.shape, reshape_index(tuple(map(_position, axes)), shape, result.shape)
        )
        stores = Nest((), (), self.call.stores).substitute(values, (), ()).stores
        arguments = _arguments(axes, f"{c_type(dtypes.widened(result.dtype))} {RESULT}")
        with writer.block(f"LG_FN void store({arguments}) const"):
            writer.store_all(stores)

    def loads_across(self, operand: int) -> bool:
        """Whether the operand lies in memory with neighbouring rows, not columns, side by side."""
        loads = (x for x in ex.walk([self.call.loads[operand]]) if x.op == "load")
        return _across(self.call.operands[operand].shape, [x.position for x in loads])

    def stores_across(self) -> bool:
        return _across(self.call.result.shape, [store.offset for store in self.call.stores])

    def draft(
        self,
        name: str,
        blocks: Size,
        threads: int,
        *,
        files: Sequence[str] = (),
        attributes: str = "",
        tables: str = "",
        shared_bytes: int = 0,
        resident: int = 0,
    ) -> Draft:
        """The kernel that runs `lg_name`, from `name`.cuh or from `files`, on this `Io`."""
        text = "\n".join(map(template_text, files or [name]))
        members = parameters(self.job, self._methods)
        fields = "".join(f"  {type} {member};\n" for type, member in members)
        preamble = f"{text}\n{tables}struct Io {{\n{fields}{self._methods.text()}\n}};\n"
        body = Writer()
        body.sizes = self._methods.sizes
        body.line(f"lg_{name}(Io{{{', '.join(member for _, member in members)}}});")
        return Draft(
            name,
            body,
            blocks,
            threads,
            preamble=preamble,
            attributes=attributes,
            shared_bytes=shared_bytes,
            resident=resident,
        )


def template_text(name: str) -> str:
    return resources.files("legato.backends.cuda.kernels").joinpath(f"{name}.cuh").read_text()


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


def _assign(shape: Shape, index: Index) -> dict[Variable, Size]:
    """The values that put the variables of `iterate(shape, "i")` at `index`."""
    used = (i for i, size in zip(index, shape, strict=True) if not dim.same(size, 1))
    return dict(zip(iterate(shape, "i")[0], used, strict=True))


def _arguments(axes: Iterable[Variable], last: str) -> str:
    return ", ".join([*(f"idx {axis.name}" for axis in axes), last])
