"""What a placement may be chosen for. Kept apart, so that the command's help loads quickly."""

from enum import Enum


class Aim(str, Enum):
    BALANCE = "balance"
    TIME = "time"
    ENERGY = "energy"
    FRAGMENTATION = "fragmentation"
