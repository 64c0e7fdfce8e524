import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shm.checksum import object_checksums, stretch_sums

KEY = bytes(range(16))
MASK = 2**64 - 1
STEP = 0x9E3779B97F4A7C15


def mix(word):
    word = (word ^ word >> 32) * 0xD6E8FEB86659FD93 & MASK
    word ^= word >> 32
    word = word * (2 * word + 1) & MASK
    return word ^ word >> 32


def by_the_book(key, generation, part, data):
    seed = STEP
    for field in (int.from_bytes(key[:8], "little"), int.from_bytes(key[8:], "little"), generation, part, len(data)):
        seed = mix(seed ^ field) + STEP & MASK
    words = np.frombuffer(data, "<u8").tolist()
    return seed + sum(mix(word ^ (seed + index * STEP & MASK)) for index, word in enumerate(words)) & MASK


@pytest.mark.parametrize("parts", [1, 3, 12])
def test_the_sums_of_stretches_that_are_cut_anywhere_add_up_to_the_checksums(parts):
    rng = np.random.default_rng(parts)
    data, part_bytes = rng.bytes(480), 480 // parts
    expected = [by_the_book(KEY, MASK, part, data[part * part_bytes :][:part_bytes]) for part in range(parts)]
    for _ in range(20):
        cuts = [0, *sorted(8 * rng.integers(0, 61, 4)), 480]
        sums = [
            stretch_sums(KEY, MASK, parts, part_bytes, int(a), [data[a:b][:16], data[a:b][16:]])
            for a, b in itertools.pairwise(cuts)
        ]
        assert np.sum(sums, axis=0).tolist() == expected


def checksum(words, key=KEY, generation=1):
    return int(object_checksums(key, generation, 1, [words])[0])


def cut(data, words):
    edges = [0, *sorted(8 * word % (len(data) + 8) for word in words), len(data)]
    return [memoryview(data)[start:stop] for start, stop in itertools.pairwise(edges)]


def test_the_value_that_stored_objects_depend_on_never_changes():
    assert checksum(bytes(range(256))) == 0xF0908BAFCAD15AC0


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, MASK), st.integers(1, 4), st.integers(1, 70), *[st.lists(st.integers(0, 300), max_size=5)] * 2)
def test_an_object_cut_anywhere_has_the_defined_checksums_and_is_copied(generation, parts, words, cuts, target_cuts):
    size = 8 * words
    data, target = np.random.default_rng(words).bytes(parts * size), bytearray(parts * size)
    expected = [by_the_book(KEY, generation, part, data[part * size :][:size]) for part in range(parts)]
    assert object_checksums(KEY, generation, parts, cut(data, cuts)).tolist() == expected
    assert object_checksums(KEY, generation, parts, cut(data, cuts), cut(target, target_cuts)).tolist() == expected
    assert target == data


def test_it_binds_key_generation_part_and_length():
    zeros = bytes(64)
    values = [
        *object_checksums(KEY, 1, 2, [zeros * 2]).tolist(),
        checksum(zeros, key=b"\1" + KEY[1:]),
        checksum(zeros, key=KEY[:-1] + b"\0"),
        checksum(zeros, generation=2),
        checksum(zeros + bytes(8)),
    ]
    assert len(set(values)) == len(values)


@pytest.mark.parametrize("fill", [0, 0x3F803F803F803F80, MASK, None])
def test_pairs_of_flipped_bits_swaps_and_zeroed_ranges_all_differ(fill):
    words = (
        np.random.default_rng(0).integers(0, MASK, 2048, np.uint64) if fill is None else np.full(2048, fill, np.uint64)
    )
    words[5] ^= np.uint64(1)  # so that moving it shows in constant data
    variants = [words]
    for first, second in itertools.combinations([0, 1, 2, 5, 64, 512, 1024, 2047], 2):
        for bit in (15, 31, 32, 63):
            variants.append(words.copy())
            variants[-1][[first, second]] ^= np.uint64(1 << bit)
        variants.append(words.copy())
        variants[-1][[first, second]] = words[[second, first]]
        variants.append(words.copy())
        variants[-1][first:second] = 0
    variants += [words.reshape(4, -1)[list(order)].ravel() for order in itertools.permutations(range(4))]
    distinct = {variant.tobytes() for variant in variants}
    assert len(distinct) > 100
    # Even 32 of the bits tell them apart.
    assert len({checksum(data) >> 32 for data in distinct}) == len(distinct)


@pytest.mark.parametrize(
    ("parts", "pieces", "targets"),
    [
        (1, [bytes(12), bytes(4)], []),
        (3, [bytes(16)], []),
        (0, [], []),
        (1, [bytes(16)], [bytearray(8)]),
        (1, [bytes(8)], [bytes(8)]),
    ],
)
def test_sizes_that_do_not_fit_and_read_only_targets_are_refused(parts, pieces, targets):
    with pytest.raises(ValueError):
        object_checksums(KEY, 1, parts, pieces, targets)
