import numpy as np

from isn_controller.flows.columns import AggregateRows
from isn_controller.flows.header_index import HeaderIndex


def test_it_agrees_with_a_dict_while_headers_come_and_go():
    random = np.random.default_rng(1)
    aggregates = AggregateRows(4)
    index, rows = HeaderIndex(aggregates), {}
    for _ in range(200):
        headers = random.integers(4, size=(random.integers(40), 5), dtype=np.int32)
        keys = list(map(tuple, headers.tolist()))
        assert index.find(headers).tolist() == [rows.get(key, 0) for key in keys]
        for key, row in zip(keys, index.find_or_make(headers).tolist(), strict=True):
            assert rows.setdefault(key, row) == row
        gone = [key for key in rows if random.random() < 0.05]
        index.free(np.array([rows.pop(key) for key in gone], np.int64))
        assert np.flatnonzero(aggregates.live).tolist() == sorted(rows.values())
    assert len(rows) > 200
