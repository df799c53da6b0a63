"""The names of scaling formats, which ops take in their place."""

import itertools

import pytest

import quantlib as ql
from quantlib.formats import BLOCKS, FP8_DTYPES, SUBCHANNEL, ScalingFormat, format_named
from quantlib.quantize.quantizer import in_mx_layout, quantizer_named
from tests.support.data import MXFP8, QUANTIZERS, SHARED, TILES


def test_a_format_is_found_by_its_name():
    formats = [ScalingFormat(*fields) for fields in itertools.product(BLOCKS, FP8_DTYPES, (True, False))]
    for scaling in [*formats, *(ScalingFormat(SUBCHANNEL, shared=True, as_mx=as_mx) for as_mx in (False, True))]:
        assert format_named(scaling.name) == scaling


def test_so_is_a_quantizer():
    for quantizer in (*QUANTIZERS, SHARED, MXFP8, *in_mx_layout((SHARED, TILES))):
        assert quantizer_named(quantizer._scheme) == quantizer


def test_a_block_that_no_layout_holds_is_refused():
    with pytest.raises(ValueError, match=r"block is \(1, 64\)"):
        type("Odd", (ql.Quantizer,), {"block": (1, 64)})()
