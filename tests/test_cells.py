import pytest

from isn_controller.errors import InputError
from isn_tools.cells import DATE_ORDERS, read_number, read_stamp

MIDNIGHT = 1_704_931_200  # 11 January 2024


@pytest.mark.parametrize("order", DATE_ORDERS)
@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-11T13:05:00+01:00",
        "2024/1/11 1:05 p.m.",
        "2024.01.11_13:05:00,0 CET",
        "202401111305",
        "20240111T130500Z",
        "11-Jan-24 13:05",
        "11JAN2024 13:05",
        "Thursday, January 11th, 2024 at 1:05PM",
    ],
)
def test_a_plain_date_needs_no_order(cell, order):
    assert read_stamp(cell, order)[0] == read_stamp(cell)[0] == MIDNIGHT + 47_100


def test_a_day_and_a_month_are_never_swapped_to_fit():
    assert read_stamp("11/01/2024", "day-first")[0] == MIDNIGHT
    assert read_stamp("Thu 1/11/24", "month-first")[0] == MIDNIGHT
    assert read_stamp("13/01/2024", "month-first") is None
    assert read_stamp("01/13/2024", "day-first") is None
    assert read_stamp("11/01/2024") is None


@pytest.mark.parametrize(
    "cell",
    ["12", "120524", "1,012.25", "January 2024", "11 Jan", "Monday", "13:05", "2024-13-01", "1e999"]
    + [f"2024-01-11 {clock}" for clock in ("24:01", "13:60", "05")],
)
def test_no_part_of_a_date_is_made_up(cell):
    assert [read_stamp(cell, order) for order in DATE_ORDERS] == [None, None]


@pytest.mark.parametrize("cell", ["1,234.5", "1.234,5", "1 234,5", "1'234.5", "1,2345E+03"])
def test_a_number_may_have_either_decimal_mark(cell):
    assert read_number(cell, "") == 1234.5


def test_a_lone_mark_before_three_digits_needs_a_known_meaning():
    assert (read_number("1,200", ","), read_number("1.200", ".")) == (1200, 1.2)
    with pytest.raises(InputError, match="a thousand times"):
        read_number("1,200", ".")
