"""The `hash:` block, by which a topology declares a switch's CRC."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from isn_controller.allocator.crc import FIELD_BYTES, Crc
from isn_controller.errors import InputError


def _number(value: Any) -> int:
    text = str(value).strip().lower()
    if not re.fullmatch(r"0x[0-9a-f]{1,16}|[0-9]{1,20}", text):
        raise InputError(f"{value!r} is not a number; write it like 4129 or 0x1021")
    return int(text, 16 if "x" in text else 10)


def _field(value: Any) -> str:
    if (name := re.sub(r"[ \-]", "_", str(value).strip().lower())) not in FIELD_BYTES:
        raise InputError(f"cannot hash {value!r}; the fields are {', '.join(FIELD_BYTES)}")
    return name


Number = Annotated[int, BeforeValidator(_number)]


class HashEntry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    polynomial: Number
    seed: Number = 0
    fields: Annotated[
        tuple[Annotated[str, BeforeValidator(_field)], ...], Field(min_length=1, max_length=16)
    ] = tuple(FIELD_BYTES)
    width: Annotated[int, Field(ge=8, le=32)] | None = None
    reflected: bool = False
    xor_out: Number = 0

    @property
    def crc(self) -> Crc:
        width = self.width or (16 if self.polynomial < 1 << 17 else 32)
        polynomial = self.polynomial & ~(1 << width)  # its top term may be written or not
        return Crc(polynomial, self.seed, self.fields, width, self.reflected, self.xor_out)

    @model_validator(mode="after")
    def _fits_its_width(self) -> "HashEntry":
        crc = self.crc
        for name in ("polynomial", "seed", "xor_out"):
            if getattr(crc, name) >> crc.width:
                raise InputError(f"{name} {getattr(self, name):#x} has more than {crc.width} bits")
        if not crc.polynomial & 1:
            raise InputError(
                f"polynomial {self.polynomial:#x} is even, so it may be in reversed form; write it "
                "like 0x1021 or 0x04c11db7, with `reflected: true` if the switch reflects bits"
            )
        return self
