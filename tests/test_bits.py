from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

import fi_core
from fi_attention import pack_segments, packbits, segment_packbits

each_order = pytest.mark.parametrize("bitorder", ["big", "little"])


def flags(count, device):
    return (torch.rand(count) < 0.5).to(device)


def numpy_packed(x, bitorder="big"):
    return np.packbits(x.cpu().numpy(), bitorder=bitorder).tolist()


def numpy_segments(x, offsets, bitorder="big"):
    parts = [numpy_packed(x[start:end], bitorder) for start, end in pairwise(offsets)]
    return sum(parts, []), list(accumulate(map(len, parts), initial=0))


@each_order
@pytest.mark.parametrize("count", [0, 1, 8, 13, 4096, 4104, 13001])
def test_packbits_is_numpys(count, bitorder, any_device):
    x = flags(count, any_device)
    packed = packbits(x, bitorder)
    assert packed.dtype is torch.uint8 and packed.tolist() == numpy_packed(x, bitorder)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_every_nonzero_integer_is_a_set_bit(dtype, any_device):
    x = (torch.randint(256, (3, 3000)) * flags(3000, "cpu")).to(any_device, dtype)
    assert packbits(x).tolist() == numpy_packed(x)


@pytest.mark.parametrize("part", [*(slice(start, -3) for start in range(1, 9)), slice(None, None, 2)], ids=str)
def test_views(part, any_device):
    x = flags(13001, any_device)[part]
    assert packbits(x, "little").tolist() == numpy_packed(x, "little")


@each_order
@pytest.mark.parametrize(
    ("lengths", "dtype"),
    [([], torch.int32), ([0, 0], torch.int32), ([0, 9001, 0, 0, 8, 1, 12345, 7, 0], torch.int64)]
    + [([n % 23 for n in range(600)], torch.int32)],
    ids=["none", "empty", "long", "many"],
)
def test_each_segment_starts_a_new_byte(lengths, dtype, bitorder, any_device):
    offsets = list(accumulate(lengths, initial=3))
    x = flags(offsets[-1] + 20, any_device)
    expected, expected_offsets = numpy_segments(x, offsets, bitorder)
    for place in "cpu", any_device:
        packed, byte_indptr = segment_packbits(x, torch.tensor(offsets, dtype=dtype, device=place), bitorder)
        assert (packed.tolist(), byte_indptr.tolist()) == (expected, expected_offsets)
        assert byte_indptr.dtype is dtype and byte_indptr.device == x.device
    roomy, _ = pack_segments(x, torch.tensor(offsets, dtype=dtype, device=any_device), bitorder)
    assert roomy[: len(expected)].tolist() == expected and not roomy[len(expected) :].any()


def test_out_is_filled_and_returned(any_device):
    x, offsets = flags(30, any_device), [0, 9, 30]
    whole = torch.full((40,), 7, dtype=torch.uint8, device=any_device)
    out = whole[::2]
    assert pack_segments(x, torch.tensor(offsets, device=any_device), out=out)[0] is out
    assert out[:5].tolist() == numpy_segments(x, offsets)[0] and (whole[1::2] == 7).all() and (out[5:] == 7).all()


# Offsets into 40 elements, the room in `out`, the argument to blame, and the segments before the bad one.
BAD = [
    ([0, 9, 41], 9, "indptr", 1),
    ([0, 40, 0, 40], 9, "indptr", 1),
    ([-8, 9, 20], 9, "indptr", 0),
    ([0, 9, 2**62, -(2**62)], 9, "indptr", 1),
    ([0, 9, 20, 40], 5, "out", 2),
]


@pytest.mark.parametrize(("offsets", "room", "name", "good"), BAD)
def test_a_kernel_skips_and_reports_bad_segments(offsets, room, name, good, kernel_device):
    x, whole = flags(40, kernel_device), torch.full((20,), 7, dtype=torch.uint8, device=kernel_device)
    packed, byte_indptr = pack_segments(x, torch.tensor(offsets, device=kernel_device), out=whole[:room])
    with pytest.raises(ValueError, match=f"pack_segments: {name}"):
        fi_core.check_errors(wait=True)
    expected, starts = numpy_segments(x, offsets[: good + 1])
    assert byte_indptr.tolist() == starts[:good] + [-1] * (len(offsets) - good)
    assert packed[: len(expected)].tolist() == expected and (whole[room:] == 7).all()


@pytest.mark.parametrize(("offsets", "name"), [(case[0], case[2]) for case in BAD if case[2] == "indptr"])
def test_segment_packbits_raises_for_bad_segments(offsets, name, device):
    with pytest.raises(ValueError, match=name):
        segment_packbits(flags(40, device), torch.tensor(offsets, device=device))


@pytest.mark.gpu
def test_elements_past_two_to_the_32():
    x, tail = torch.zeros(2**32 + 20_000, dtype=torch.bool, device="cuda"), flags(20_000, "cuda")
    x[2**32 :] = tail
    packed = packbits(x)
    assert not packed[: 2**29].max() and packed[2**29 :].tolist() == numpy_packed(tail)
    packed, byte_indptr = segment_packbits(x, torch.tensor([0, 2**32 + 3, len(x)], device="cuda"))
    expected, starts = numpy_segments(tail, [0, 3, len(tail)])
    assert packed[2**29 :].tolist() == expected and byte_indptr[1:].tolist() == [2**29 + n for n in starts[1:]]


def test_bad_arguments_are_named():
    x, indptr = flags(40, "cpu"), torch.tensor([0, 40])
    for call, message in [
        (lambda: packbits(x.float()), "x has dtype"),
        (lambda: packbits(x, "middle"), "bitorder is 'middle'"),
        (lambda: segment_packbits(x, indptr[:0]), "indptr is empty"),
        (lambda: pack_segments(x, indptr, out=torch.empty(4, dtype=torch.uint8)), "out has 4 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
