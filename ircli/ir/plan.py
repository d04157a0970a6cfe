"""The plan: how to distribute a program. A key is one field here, from which its check and its JSON Schema follow.

The fields' types are read at run time, so this module does not postpone annotations.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast, dataclass_transform, get_args

from ircli.support.documents.located import Items, Table
from ircli.support.errors import Location

T = TypeVar("T")

# Each of these has a check in formats/plan/schema.py and a schema in docs/make_schemas.py.
Count = Annotated[int, "1 or more"]
Amount = Annotated[float, "0 or more"]
Limit = Annotated[float, "above 0"]
Betas = Annotated[tuple[float, float], "each at least 0 and less than 1"]
FloatDtype = Annotated[str, "a float dtype"]
AxisName = Annotated[str, "an identifier"]
ModulePort = Annotated[str, "ending in :in or :out"]
KnownSize = Annotated[int | str, "0 or more, or an expression of named sizes"]
ShardedDims = tuple[tuple[str, ...] | str | None, ...]


class Key(NamedTuple):
    """A field of a section. `type` is without its `| None`, and `example` is for hints."""

    type: Any
    default: Any
    doc: str
    example: str
    required: bool

    @property
    def is_section(self) -> bool:
        return isinstance(self.type, type) and issubclass(self.type, Section)


def key(default: T, doc: str, example: str = "", required: bool = False) -> T:
    """A required key has a default too: one source of a plan may lack what another gives."""
    return cast(T, Key(None, default, doc, example, required))


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Section:
    """A mapping of a plan, declared like a frozen dataclass; real ones would slow every start.

    `locations` has the keys that were written, and where. A section that is built in code has none.
    """

    KEYS: ClassVar[dict[str, Key]]
    locations: Mapping[str, Location | None] | None

    def __init_subclass__(cls) -> None:
        cls.KEYS = {}
        for name, type_ in cls.__annotations__.items():
            choices = get_args(type_)
            cls.KEYS[name] = getattr(cls, name)._replace(type=choices[0] if NoneType in choices else type_)
            setattr(cls, name, cls.KEYS[name].default)

    def __init__(self, locations: Mapping[str, Location | None] | None = None, **values: Any) -> None:
        if unknown := values.keys() - self.KEYS:
            raise TypeError(f"{type(self).__name__} has no key {min(unknown)!r}")
        vars(self).update(values, locations=locations)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a plan is immutable; use `replace`")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.to_table() == other.to_table()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_table()})"

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        """From plain data that is known to be right."""
        keys = cls.KEYS
        values = {name: keys[name].type.of(value) if keys[name].is_section else value for name, value in data.items()}
        return cls(**values, locations={name: data.where(name) if isinstance(data, Table) else None for name in data})

    def to_table(self, location: Location | None = None) -> Table:
        """The given keys as plain data, which shares no mapping with this section."""
        table = Table(location)
        for name in self.given:
            value, where = getattr(self, name), self.where(name)
            if isinstance(value, Section):
                value = value.to_table(where)
            elif isinstance(value, Mapping):
                entries, value = value, Table(where)
                for pattern, entry in entries.items():
                    value.put(pattern, entry, self.where(name, pattern))
            table.put(name, value, where)
        return table

    @cached_property
    def given(self) -> tuple[str, ...]:
        """The keys that were written, even at their default, or that differ from it."""
        keys = self.KEYS
        written = [name for name in keys if keys[name].required] if self.locations is None else self.locations
        return tuple(name for name in keys if name in written or getattr(self, name) != keys[name].default)

    def where(self, name: str, *inner: Any) -> Location | None:
        """The line of a key, as in `where("stages", "starts", 0)`, or else of the nearest key around it."""
        value, location = getattr(self, name), None
        if inner and isinstance(value, Section | Table | Items):
            location = value.where(*inner)
        return location or (self.locations or {}).get(name)

    def replace(self, **changes: Any) -> Self:
        return type(self)(self.locations, **{name: getattr(self, name) for name in self.given} | changes)

    def without(self, *names: str) -> Self:
        """A pass drops the keys that it has carried out, so that running it again changes nothing."""
        kept = {name: getattr(self, name) for name in self.given if name not in names}
        return type(self)(**kept, locations={name: self.where(name) for name in kept})


_ADAM = ("lr", "betas", "eps", "weight_decay")
OPTIMIZER_KEYS = {"sgd": ("lr", "momentum", "dampening", "nesterov", "weight_decay"), "adam": _ADAM, "adamw": _ADAM}


class Optimizer(Section):
    kind: Literal["sgd", "adam", "adamw"] = key("sgd", "The optimizer, as PyTorch defines it.", "adamw", required=True)
    lr: Amount = key(1e-3, "The learning rate.")
    momentum: Amount = key(0.0, "For sgd: the momentum factor.")
    dampening: Amount = key(0.0, "For sgd: the dampening of the momentum.")
    nesterov: bool = key(False, "For sgd: Nesterov's momentum.")
    weight_decay: Amount | None = key(None, "The weight decay; adamw decouples it from the gradient.")
    betas: Betas = key((0.9, 0.999), "For adam and adamw: the decay rates of the two moments.")
    eps: Amount = key(1e-8, "For adam and adamw: what is added to the denominator.")


class Zero(Section):
    stage: Literal[0, 1, 2, 3] = key(
        0, "1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too.", "1", required=True
    )
    axis: Sequence[str] = key((), "The mesh axis to shard over, or a list of them.", "dp", required=True)


class Train(Section):
    loss: str | None = key(None, "The output or value to minimise.")
    params: Sequence[str] = key((), "Patterns for the inputs and parameters to train. Other parameters are frozen.")
    optimizer: Optimizer | None = key(None, "Without one, the step yields gradients.", "{kind: adamw, lr: 3e-4}")
    clip_norm: Limit | None = key(None, "The limit on the global norm of the gradients.")
    zero: Zero = key(Zero(), "Shards the training state over data-parallel ranks.", "{stage: 1, axis: dp}")
    micro_batches: Count = key(1, "Into how many parts the batch is split.")
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] = key(
        "1f1b", "The order in which a pipeline runs its micro-batches."
    )
    recompute: Sequence[str] = key(
        (),
        "What the backward pass computes again: `selective` for what is cheap and large, `full` for each repeated "
        "layer, or patterns for modules.",
    )
    regather: Sequence[str] = key(
        (), "Mesh axes over which the backward pass gathers an activation again, so that only its shard is kept."
    )
    overlap: bool = key(False, "Data-parallel communication runs beside compute.")
    precision: FloatDtype | None = key(None, "The float dtype to compute in.")


class Serve(Section):
    precision: FloatDtype | None = key(None, "The float dtype of the weights, the KV cache and the products.")


class Parallel(Section):
    data: Sequence[str] = key((), "The mesh axis that shards the batch, or a list of them.", "dp")
    context: str | None = key(None, "The axis that shards the tokens of a sequence.", "cp")
    tensor: str | None = key(None, "The axis that shards heads, the width of an MLP and the vocabulary.", "tp")
    sequence: bool = key(False, "Between the blocks, `tensor` shards the tokens too.")
    expert: str | None = key(None, "The axis that shards the experts. It may be one of `data`.", "ep")


class Stages(Section):
    axis: str = key("", "The mesh axis of the pipeline.", "pp", required=True)
    starts: Sequence[str] | None = key(
        None, "The modules that begin stages 1, 2 and so on. Without it, stages are balanced."
    )
    chunks: Count = key(1, "How many chunks of the model each rank holds.")


class Plan(Section):
    """`dims`, `mesh`, `shard` and `train.params` take effect as a program is read, the other keys in the passes."""

    dims: Mapping[str, KnownSize] = key({}, "Values for the named sizes of the program.", "{batch: 8}")
    mesh: Mapping[AxisName, Count] = key({}, "The size of each mesh axis. The last varies fastest.", "{dp: 2, tp: 4}")
    parallel: Parallel = key(
        Parallel(),
        "The role of each mesh axis, from which layouts are derived. `shard` and `activations` win over it.",
        "{data: dp, tensor: tp}",
    )
    shard: Mapping[str, ShardedDims] = key(
        {},
        "Patterns for input and parameter names, each with an axis, a list of axes or null per dimension. "
        "`*` matches any text, and the first match wins.",
        '{"*.weight": [tp, null]}',
    )
    activations: Mapping[ModulePort, ShardedDims] = key(
        {},
        "Patterns for modules, ending in `:in` (the first input) or `:out` (the result), each with a `shard` list.",
        '{"*.norm:in": [dp, tp, null]}',
    )
    stages: Stages | None = key(None, "Splits the program into the stages of a pipeline.", "{axis: pp}")
    train: Train = key(Train(), "Makes the program one training step.", "{loss: out0, optimizer: {kind: sgd, lr: 0.1}}")
    serve: Serve = key(Serve(), "For a program that does not train.", "{precision: bf16}")

    def without_train(self, *names: str) -> Self:
        """Without these keys of `train`, and without that section if it has no others."""
        train = self.train.without(*names)
        return self.replace(train=train) if train.given else self.without("train")
