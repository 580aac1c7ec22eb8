"""TransformerEngine's enums."""

from enum import Enum, auto
from typing import TypeVar

Member = TypeVar("Member", bound=Enum)


def member_named(kind: type[Member], argument: str, name: str, suffix: str = "") -> Member:
    """The member with this name, in upper or lower case. `argument` is for the error message."""
    members = {member.name.removesuffix(suffix).lower(): member for member in kind}
    if name.lower() not in members:
        raise ValueError(f"{argument} is {name!r}; it must be one of {', '.join(map(repr, members))}")
    return members[name.lower()]


class AttnBiasType(Enum):
    NO_BIAS = auto()
    PRE_SCALE_BIAS = auto()
    POST_SCALE_BIAS = auto()


class AttnMaskType(Enum):
    NO_MASK = auto()
    PADDING_MASK = auto()
    CAUSAL_MASK = auto()
    PADDING_CAUSAL_MASK = auto()
    CAUSAL_BOTTOM_RIGHT_MASK = auto()
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = auto()

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


def canonicalize_attn_mask_type(attn_mask_type: str) -> AttnMaskType:
    """The type of a name such as "padding_causal", whose words may come in any order."""
    types = {member.name.lower().replace("_mask", ""): member for member in AttnMaskType}
    types["no_mask"] = types.pop("no")
    for name, member in types.items():
        if sorted(name.split("_")) == sorted(attn_mask_type.split("_")):
            return member
    raise ValueError(f"attn_mask_type is {attn_mask_type!r}; it must be one of {', '.join(map(repr, types))}")


class AttnSoftmaxType(Enum):
    VANILLA_SOFTMAX = auto()
    OFF_BY_ONE_SOFTMAX = auto()
    LEARNABLE_SOFTMAX = auto()

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        return member_named(cls, "softmax_type", softmax_type, "_SOFTMAX")


class QKVFormat(Enum):
    SBHD = auto()
    BSHD = auto()
    THD = auto()


class QKVLayout(Enum):
    """A format, and the number of arrays that hold q, k and v."""

    BS3HD = QKVFormat.BSHD, 1
    BSHD_BS2HD = QKVFormat.BSHD, 2
    BSHD_BSHD_BSHD = QKVFormat.BSHD, 3
    T3HD = QKVFormat.THD, 1
    THD_T2HD = QKVFormat.THD, 2
    THD_THD_THD = QKVFormat.THD, 3

    @property
    def arrays(self) -> int:
        return self.value[1]

    def get_qkv_format(self) -> QKVFormat:
        return self.value[0]

    def is_thd(self) -> bool:
        return self.get_qkv_format() is QKVFormat.THD

    def is_qkvpacked(self) -> bool:
        return self.arrays == 1

    def is_kvpacked(self) -> bool:
        return self.arrays == 2

    def is_separate(self) -> bool:
        return self.arrays == 3

    def to_qkvpacked(self) -> "QKVLayout":
        return QKVLayout((self.get_qkv_format(), 1))

    def to_kvpacked(self) -> "QKVLayout":
        return QKVLayout((self.get_qkv_format(), 2))

    def to_separate(self) -> "QKVLayout":
        return QKVLayout((self.get_qkv_format(), 3))


class CPStrategy(Enum):
    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(Enum):
    DualChunkSwap = 0
    Striped = 1
