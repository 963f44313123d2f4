"""A damaged installation gets a refusal with a remedy."""

import ctypes
from contextlib import suppress

import pytest

from cmtrace.loader.btf import BadTypes, Btf, Kind
from tests.unit.btf_samples import TYPES, array, elf, entry, questions, record, section

WHOLE = elf(section())


def test_the_sample_is_sound():
    types = Btf(WHOLE)
    assert ctypes.sizeof(types.struct("pair")) == 12 and types.enum("kind") == {"A": 7}
    assert types.maps() == {"table": (2, 2, None, types.struct("pair"))}


def test_a_cut_at_any_byte_is_refused():
    for size in range(len(WHOLE)):
        with pytest.raises(BadTypes, match="install cmtrace again"):
            Btf(WHOLE[:size])


def test_no_flipped_bit_gives_another_error():
    for bit in range(8 * len(WHOLE)):
        data = bytearray(WHOLE)
        data[bit // 8] ^= 1 << bit % 8
        with suppress(BadTypes):
            for question in questions(Btf(bytes(data))):
                with suppress(BadTypes):
                    question()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({3: entry(Kind.TYPEDEF, "a", 4)}, "contains itself"),
        ({3: entry(Kind.TYPEDEF, "a", 99)}, "type 99 is missing"),
        ({3: entry(Kind.TYPEDEF, "a", 0)}, "'void' is not a number"),
        ({2: array(1, 2**32 - 1)}, "takes 17,179,869,180 bytes"),
        ({2: array(11, 2**28), 11: record("", 0)}, "takes 0 bytes"),
        ({4: record("pair", 12, _fields_=1, b=3)}, "a name of Python's own"),
        ({4: record("pair", 12, 2, a=1, b=3)}, "packed or padded"),
        ({4: record("a", 4, a=1)}, "no struct 'pair'"),
    ],
)
def test_a_type_that_makes_no_sense_is_refused(changes, words):
    with pytest.raises(BadTypes, match=words):
        Btf(elf(section(TYPES | changes))).struct("pair")
