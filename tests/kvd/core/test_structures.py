import random

import numpy as np

from kvd.core.index import KeyIndex
from kvd.core.space import FreeSpace, cut, gaps


def test_the_index_agrees_with_a_dict():
    rng, index, expected = random.Random(0), KeyIndex(), {}
    stored = np.array([[row % 150, row % 150 % 2] for row in range(600)], np.uint64)  # four rows for each key
    for _ in range(300):
        rows = [row for row in rng.sample(range(600), 20) if row not in expected.values()]
        inserted = index.insert(stored, np.array(rows, np.int64))
        assert inserted.tolist() == [expected.setdefault(row % 150, row) == row for row in rows]
        gone = [expected.pop(key) for key in rng.sample(sorted(expected), min(len(expected), rng.randrange(12)))]
        index.remove(stored, np.array(gone, np.int64))
        assert index.find(stored, stored).tolist() == [expected.get(row % 150, -1) for row in range(600)]
        assert index.count == len(expected)


def test_space_is_merged_taken_in_few_pieces_and_cut_into_objects():
    space = FreeSpace()
    space.release(np.array([[50, 3], [0, 4], [20, 10], [4, 2], [40, 1]]))
    assert space.holes.tolist() == [[0, 6], [20, 10], [40, 1], [50, 3]]
    taken = space.take(12)
    assert taken.tolist() == [[20, 10], [50, 2]] and space.holes.tolist() == [[0, 6], [40, 1], [52, 1]]
    counts, pieces = cut(taken, 4)
    assert counts.tolist() == [1, 1, 2] and pieces.tolist() == [[20, 4], [24, 4], [28, 2], [50, 2]]
    assert gaps(pieces, 10, 60).tolist() == [[10, 10], [30, 20], [52, 8]]
