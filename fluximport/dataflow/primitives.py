"""What each primitive is, in terms that other packages can use without knowing its name."""

from enum import Enum, auto


class Kind(Enum):
    """A class of operations. Any primitive that is not listed below is `OTHER`."""

    MATMUL = auto()
    GROUPED_MATMUL = auto()
    """A product that picks one of several matrices for each row, as experts do."""
    CONVOLUTION = auto()
    LOOKUP = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MAXIMUM = auto()
    ROOT = auto()
    """A square root, its inverse, or another real power."""
    EXP = auto()
    COSINE = auto()
    SELECT = auto()
    CONCATENATE = auto()
    REARRANGEMENT = auto()
    """It keeps every element of its one operand, and may move or repeat it."""
    SLICE = auto()
    """It takes one or more parts of its first operand."""
    OTHER = auto()


INPUT_NAME = "fluximport input"
"""The name under which a program shows the model's example arrays."""

COPIES = frozenset(
    {
        "convert_element_type",
        "copy",
        "copy_p",
        "device_put",
        "layout_constraint",
        "name",
        "optimization_barrier",
        "pbroadcast",
        "pvary",
        "reshard",
        "sharding_constraint",
        "stop_gradient",
        "with_memory_space_constraint",
    }
)
"""The primitives that leave every element where it is."""

KINDS = {
    "dot_general": Kind.MATMUL,
    "ragged_dot_general": Kind.GROUPED_MATMUL,
    "conv_general_dilated": Kind.CONVOLUTION,
    "gather": Kind.LOOKUP,
    "add": Kind.ADD,
    "sub": Kind.SUBTRACT,
    "mul": Kind.MULTIPLY,
    "div": Kind.DIVIDE,
    "max": Kind.MAXIMUM,
    "exp": Kind.EXP,
    "cos": Kind.COSINE,
    "select_n": Kind.SELECT,
    "concatenate": Kind.CONCATENATE,
    **dict.fromkeys(["sqrt", "rsqrt", "pow"], Kind.ROOT),
    **dict.fromkeys([*COPIES, "reshape", "transpose", "squeeze", "broadcast_in_dim"], Kind.REARRANGEMENT),
    **dict.fromkeys(["slice", "dynamic_slice", "split", "unstack", "entry"], Kind.SLICE),
}
