import itertools

import pytest
import torch

import fi_core
from fi_attention import append_paged_kv_cache, append_paged_mla_kv_cache, get_batch_indices_positions, get_seq_lens
from views import assert_margin_untouched, view_in_nans

PAGES, HEADS, SIZE = 12, 3, 64


def ints(values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def new_tokens(device, page_size=4, index_dtype=torch.int32, sizes=(HEADS, SIZE, SIZE)):
    """All arguments but the cache: three requests, one of them without pages, and a padding token."""
    heads, k_size, v_size = sizes
    return dict(
        append_key=view_in_nans(torch.randn(5, heads, k_size, dtype=torch.float16, device=device)),
        append_value=view_in_nans(torch.randn(5, heads, v_size, dtype=torch.float16, device=device)),
        batch_indices=ints([0, 0, -1, 2, 2], device, index_dtype),
        positions=ints([page_size - 1, page_size, 99, 0, 3 * page_size - 1], device, index_dtype),
        kv_indices=ints([7, 2, 11, 5, 0], device, index_dtype),
        kv_indptr=ints([0, 2, 2, 5], device, index_dtype),
        kv_last_page_len=ints([1, 1, page_size], device, index_dtype),
    )


def expected_cache(rows, page_size=4):
    cache = torch.zeros(PAGES, page_size, *rows.shape[1:], dtype=rows.dtype, device=rows.device)
    cache[7, -1], cache[2, 0], cache[11, 0], cache[0, -1] = rows[0], rows[1], rows[3], rows[4]
    return cache


def expected_pair(arguments, page_size=4):
    return torch.stack([expected_cache(arguments[name], page_size) for name in ("append_key", "append_value")], 1)


@pytest.mark.parametrize("page_size", [4, 1])
@pytest.mark.parametrize("as_pair", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_every_form_of_cache(layout, as_pair, page_size, any_device):
    arguments = new_tokens(any_device, page_size)
    expected = expected_pair(arguments, page_size)
    expected = (expected if layout == "NHD" else expected.transpose(2, 3)).squeeze()
    cache = expected.new_zeros(expected.shape)
    append_paged_kv_cache(**arguments, paged_kv_cache=cache.unbind(1) if as_pair else cache, kv_layout=layout)
    assert torch.equal(cache, expected)


def test_odd_sizes_that_differ_between_keys_and_values_with_int64_indices(any_device):
    arguments = new_tokens(any_device, 3, torch.int64, sizes=(9, 200, 72))
    expected = [expected_cache(arguments[name], 3) for name in ("append_key", "append_value")]
    cache = [view_in_nans(torch.zeros_like(x)) for x in expected]
    append_paged_kv_cache(**arguments, paged_kv_cache=cache)
    for actual, wanted in zip(cache, expected, strict=True):
        assert torch.equal(actual, wanted)
        assert (~actual._base.isnan()).sum() == actual.numel()


def test_fp8_is_copied_bit_for_bit(any_device):
    arguments = new_tokens(any_device)
    rows = {name: arguments[name].to(torch.float8_e4m3fn) for name in ("append_key", "append_value")}
    expected = expected_pair({name: x.view(torch.uint8) for name, x in rows.items()})
    cache = torch.zeros_like(expected)
    append_paged_kv_cache(**arguments | rows, paged_kv_cache=cache.view(torch.float8_e4m3fn))
    assert torch.equal(cache, expected)


def test_no_tokens(any_device):
    arguments = new_tokens(any_device)
    cache = torch.zeros_like(expected_pair(arguments))
    empty = {name: arguments[name][:0] for name in ("append_key", "append_value", "batch_indices", "positions")}
    append_paged_kv_cache(**arguments | empty, paged_kv_cache=cache)
    assert not cache.any()


@pytest.mark.parametrize("form", ["one tensor", "views made outside", "views made inside"])
def test_compiles_when_keys_and_values_share_a_tensor(form, device):
    arguments = new_tokens(device)
    expected = expected_pair(arguments).transpose(2, 3)
    cache = expected.new_zeros(expected.shape)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def write(given):
        pair = (given[:, 0], given[:, 1]) if form == "views made inside" else given
        append_paged_kv_cache(**arguments, paged_kv_cache=pair, kv_layout="HND")

    write((cache[:, 0], cache[:, 1]) if form == "views made outside" else cache)
    assert torch.equal(cache, expected)


# The argument, the entry and its bad value, then the pages that are left unwritten.
BAD_INDICES = [
    ("batch_indices", 0, 3, [7]),
    ("batch_indices", 0, -2, [7]),
    ("positions", 1, 8, [2]),
    ("positions", 1, -1, [2]),
    ("kv_indices", 2, PAGES, [11]),
    ("kv_indices", 2, -1, [11]),
    ("kv_indptr", 3, 6, [11, 0]),
    ("kv_indptr", 0, -1, [7, 2]),
    ("kv_indptr", 0, 3, [7, 2]),
]


@pytest.mark.parametrize(("name", "entry", "value", "skipped"), BAD_INDICES)
def test_kernel_skips_and_reports_a_bad_index(name, entry, value, skipped, kernel_device):
    arguments = new_tokens(kernel_device)
    expected = expected_pair(arguments)
    expected[skipped] = 0
    cache = view_in_nans(torch.zeros_like(expected))
    arguments[name][entry] = value
    append_paged_kv_cache(**arguments, paged_kv_cache=cache)
    with pytest.raises(ValueError, match=f"append_paged_kv_cache: {name}"):
        fi_core.check_errors(wait=True)
    assert torch.equal(cache, expected)
    assert (~cache._base.isnan()).sum() == cache.numel()


@pytest.mark.parametrize(("name", "entry", "value"), [case[:3] for case in BAD_INDICES])
def test_cpu_refuses_a_bad_index_before_writing(name, entry, value):
    arguments = new_tokens("cpu")
    cache = torch.zeros_like(expected_pair(arguments))
    arguments[name][entry] = value
    with pytest.raises(ValueError, match=f"{name} holds {value}"):
        append_paged_kv_cache(**arguments, paged_kv_cache=cache)
    assert not cache.any()


@pytest.mark.gpu
def test_pages_past_2_to_the_32_elements():
    arguments = new_tokens("cuda")
    expected = expected_pair(arguments)
    skipped = 2**32 // expected[0].numel() + 1
    cache = expected.new_zeros(skipped + PAGES, *expected.shape[1:])
    arguments["kv_indices"] += skipped
    append_paged_kv_cache(**arguments, paged_kv_cache=cache)
    assert torch.equal(cache[skipped:], expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_tensors():
    arguments = new_tokens("cuda:1")
    expected = expected_pair(arguments)
    cache = torch.zeros_like(expected)
    with torch.cuda.device(0):
        append_paged_kv_cache(**arguments, paged_kv_cache=cache)
        with pytest.raises(ValueError, match=r"k_cache \(from paged_kv_cache\) is on cuda:0"):
            append_paged_kv_cache(**arguments, paged_kv_cache=cache.to("cuda:0"))
    assert torch.equal(cache, expected)


CACHE = torch.zeros(PAGES, 2, 4, HEADS, SIZE, dtype=torch.float16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(kv_layout="nhd"), ValueError, "kv_layout is 'nhd'"),
        (dict(kv_layout="HND"), ValueError, r"append_key has shape \(5, 3, 64\), but needs \(5, 4, 64\)"),
        (dict(paged_kv_cache=None), TypeError, "paged_kv_cache is a NoneType"),
        (dict(paged_kv_cache=(CACHE[:, 0], None)), TypeError, "a NoneType as v"),
        (dict(paged_kv_cache=CACHE[:, :1]), ValueError, "k and v on axis 1"),
        (dict(paged_kv_cache=(CACHE, CACHE)), ValueError, "both need 4 dimensions"),
        (dict(paged_kv_cache=(CACHE[:, 0], CACHE[1:, 1])), ValueError, "paged_kv_cache's v"),
        (dict(paged_kv_cache=CACHE[:, :, :0]), ValueError, "page size 0"),
        (dict(paged_kv_cache=CACHE.bfloat16()), ValueError, "append_key has dtype torch.float16"),
        (dict(positions=ints([0])), ValueError, r"positions has shape \(1,\)"),
        (dict(kv_indptr=ints([0, 5])), ValueError, r"kv_indptr has shape \(2,\), but needs \(4,\)"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        append_paged_kv_cache(**new_tokens("cpu") | dict(paged_kv_cache=CACHE) | change)


def latent_write(device, sizes=(512, 64), page_size=4, dtype=torch.float16, index_dtype=torch.int32):
    """The arguments, the one tensor that both caches are cut from, and what it should come to hold."""
    arguments = new_tokens(device, page_size, index_dtype, (1, sum(sizes), 0))
    rows = arguments.pop("append_key")[:, 0].to(dtype)
    del arguments["append_value"]
    expected = expected_cache(rows, page_size)
    cache = view_in_nans(torch.zeros_like(expected), 16)
    parts = *rows.split(sizes, 1), *cache.split(sizes, 2)
    arguments |= zip(("append_ckv", "append_kpe", "ckv_cache", "kpe_cache"), parts, strict=True)
    return arguments, cache, expected


@pytest.mark.parametrize(
    "options",
    [{}, dict(sizes=(256, 64), page_size=1), dict(sizes=(512, 0)), dict(sizes=(75, 10), index_dtype=torch.int64)],
    ids=str,
)
def test_latent_write_into_slices_of_one_tensor(options, any_device):
    arguments, cache, expected = latent_write(any_device, **options)
    append_paged_mla_kv_cache(**arguments)
    assert torch.equal(cache, expected)
    assert_margin_untouched(cache)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_latent_write_of_fp8_into_two_tensors(dtype, any_device):
    arguments, _, expected = latent_write(any_device, dtype=dtype)
    caches = {name: arguments[name].contiguous() for name in ("ckv_cache", "kpe_cache")}
    append_paged_mla_kv_cache(**arguments | caches)
    assert torch.equal(torch.cat([x.view(torch.uint8) for x in caches.values()], 2), expected.view(torch.uint8))


def test_latent_write_of_more_tokens_than_a_block_takes(any_device):
    arguments, cache, _ = latent_write(any_device)
    rows, positions = torch.randn(19, 576).to(cache), torch.randperm(20, dtype=torch.int32)[:19].to(any_device)
    arguments |= dict(append_ckv=rows[:, :512], append_kpe=rows[:, 512:], positions=positions)
    arguments |= dict(batch_indices=torch.ones_like(positions), kv_indptr=ints([0, 0, 5, 5], any_device))
    expected = torch.zeros_like(cache)
    expected[arguments["kv_indices"][positions // 4], positions % 4] = rows
    append_paged_mla_kv_cache(**arguments)
    assert torch.equal(cache, expected)


def test_latent_write_of_no_tokens(any_device):
    arguments, cache, _ = latent_write(any_device)
    empty = {name: arguments[name][:0] for name in ("append_ckv", "append_kpe", "batch_indices", "positions")}
    append_paged_mla_kv_cache(**arguments | empty)
    assert not cache.any()


def test_latent_write_compiles_into_slices_of_one_tensor(device):
    arguments, cache, expected = latent_write(device)
    torch.compile(append_paged_mla_kv_cache, fullgraph=True, backend="aot_eager")(**arguments)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize(("name", "entry", "value", "skipped"), BAD_INDICES)
def test_latent_write_skips_and_reports_a_bad_index(name, entry, value, skipped, kernel_device):
    arguments, cache, expected = latent_write(kernel_device)
    arguments[name][entry], expected[skipped] = value, 0
    append_paged_mla_kv_cache(**arguments)
    with pytest.raises(ValueError, match=f"append_paged_mla_kv_cache: {name}"):
        fi_core.check_errors(wait=True)
    assert torch.equal(cache, expected)
    assert_margin_untouched(cache)


@pytest.mark.gpu
def test_latent_write_past_2_to_the_32_elements():
    arguments, _, expected = latent_write("cuda")
    skipped = 2**32 // expected[0].numel() + 1
    cache = expected.new_zeros(skipped + PAGES, *expected.shape[1:])
    arguments["kv_indices"] += skipped
    append_paged_mla_kv_cache(**arguments | dict(ckv_cache=cache[..., :512], kpe_cache=cache[..., 512:]))
    assert torch.equal(cache[skipped:], expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(kpe_cache=None), TypeError, "kpe_cache is a NoneType"),
        (dict(kpe_cache=CACHE[1:, 0, :, 0]), ValueError, r"kpe_cache has shape \(11, 4, 64\), but needs \(12, 4, 64\)"),
        (dict(ckv_cache=CACHE[:, 0, :, 0]), ValueError, r"append_ckv has shape \(5, 512\), but needs \(5, 64\)"),
        (dict(ckv_cache=CACHE[:, 0, :0, 0], kpe_cache=CACHE[:, 0, :0, 0]), ValueError, "page size 0"),
        (dict(append_kpe=torch.zeros(5, 64)), ValueError, "append_kpe has dtype torch.float32"),
        (dict(kv_indptr=ints([0, 5])), ValueError, r"kv_indptr has shape \(2,\), but needs \(4,\)"),
        (dict(kv_indices=ints([7, 2, 11, 5, PAGES])), ValueError, f"kv_indices holds {PAGES}"),
    ],
)
def test_latent_write_refuses_bad_arguments_before_writing(change, error, message):
    arguments, cache, _ = latent_write("cpu")
    with pytest.raises(error, match=message):
        append_paged_mla_kv_cache(**arguments | change)
    assert not cache.any()


def test_seq_lens_are_zero_without_pages(device):
    lengths = get_seq_lens(ints([0, 2, 2, 3], device), ints([5, 1, 16], device), 16)
    assert (lengths.tolist(), lengths.dtype) == ([21, 0, 16], torch.int32)
    with pytest.raises(ValueError, match="page_size is 0"):
        get_seq_lens(ints([0]), ints([]), 0)
    with pytest.raises(TypeError, match="page_size is a float"):
        get_seq_lens(ints([0]), ints([]), 16.0)


def test_the_number_of_new_tokens_may_be_a_tensor_that_changes(device):
    indptr, lengths = ints([0, 2], device), ints([9], device)
    nnz = indptr[-1]
    for count in (2, 5):
        indptr[-1] = count
        _, positions = get_batch_indices_positions(indptr, lengths, nnz)
        assert positions.tolist() == list(range(9 - count, 9))
    with pytest.raises(TypeError, match="nnz is a float"):
        get_batch_indices_positions(indptr, lengths, 5.0)


@pytest.mark.parametrize("added", [[], [1], [0, 3, 0, 0, 200, 1, 0], [1] * 37], ids=len)
def test_batch_indices_and_positions(added, any_device):
    lengths = [count + 7 * request for request, count in enumerate(added)]
    indptr = ints([0, *itertools.accumulate(added)], any_device)
    requests, positions = get_batch_indices_positions(indptr, ints(lengths, any_device), sum(added) + 2)
    expected = [(b, position) for b, length in enumerate(lengths) for position in range(length - added[b], length)]
    assert list(zip(requests.tolist(), positions.tolist(), strict=True)) == [*expected, (-1, 0), (-1, 0)]
    assert requests.dtype == positions.dtype == torch.int32


def test_batch_indices_and_positions_fill_given_int64_views(any_device):
    both = torch.full((5, 2), 77, device=any_device)
    given = both[:4].unbind(1)
    indptr, lengths = ints([1, 2, 4], any_device, torch.int64), ints([9, 2], any_device, torch.int64)
    returned = get_batch_indices_positions(indptr, lengths, 4, *given)
    assert returned[0] is given[0] and returned[1] is given[1]
    assert both.tolist() == [[-1, 0], [0, 8], [1, 0], [1, 1], [77, 77]]
    with pytest.raises(ValueError, match=r"batch_indices has shape \(4,\), but needs \(3,\)"):
        get_batch_indices_positions(indptr, lengths, 3, *given)
