"""The closest values and their levels in a crossbar, beside the parts of Jeon et al.'s compiler that need no Gurobi licence.

python benchmarks/crossbar_peer.py CHECKOUT      # of kejeon/row-col-hybrid-grouping

Their table search finds levels for the weights that can be held exactly. Their exhaustive search does the others, where their
full compiler would call Gurobi. Both sides get the same weights and the same stuck cells.
"""

import builtins
import sys
import time
from collections.abc import Callable

import numpy as np
from common import heading, row

import faqonnx
from faqonnx.base.weight import NumberFormat, Weight

FILTERS, INPUTS, SEARCHED = 512, 1024, 50


def timed(function: Callable[[], object]) -> tuple[float, object]:
    function()  # numba compiles at the first call
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def compare(rows: int, slices: int) -> None:
    from c_fault_free.cvm_numba import cvm_for_list_of_q_numba
    from c_fault_free.fawd_numba import fawd_for_list_of_q_numba
    from rc_grouping.decomp_numba import Decomp
    from rc_grouping.rccodes import RcCodes

    chip = faqonnx.generate_faultmap(0.1079, 0, cell_bits=2)
    keys = faqonnx.Mapping.load("crossbar").keys | {"slices": slices, "weight_rows": rows}
    weight = Weight("layer", "layer", "matmul", NumberFormat.full(16, True), FILTERS, INPUTS)
    placement = faqonnx.Mapping.from_keys("peer", keys).place([weight], chip.shape)["layer"]
    most = placement.format.high
    codes = np.random.default_rng(0).normal(0, most / 3.5, (FILTERS, INPUTS)).clip(-most, most).astype(np.int16)
    ours, closest = timed(lambda: placement.cells(chip).nearest(codes))
    programming, _ = timed(lambda: placement.cells(chip).levels(closest))

    cells = placement.cells(chip)
    numbers = cells.tile.expand(cells.patterns)
    # Their masks are [weights, side, slice from the most significant, row].
    low, high = (
        np.ascontiguousarray((mask[numbers] > 0).reshape(-1, rows, 2, slices)[..., ::-1].transpose(0, 2, 3, 1))
        for mask in (cells.stuck0, cells.stuck1)
    )
    book, wanted = (
        RcCodes(R_start=rows - 1, R=rows, C=slices, q_lvl=4, shift_base=4),
        codes.reshape(-1, 1).astype(np.int32),
    )
    table = Decomp(book)._gen_decomp_dict_rc()
    exact, (_, _, held, _, _) = timed(lambda: fawd_for_list_of_q_numba(wanted, high, low, 4, table))
    some = np.flatnonzero(~held)[:SEARCHED]
    arguments = (low | high)[some], high[some], wanted[some], book.rc_code, book.calc_q_code_single, 4
    search, levels = timed(lambda: cvm_for_list_of_q_numba(*arguments))
    theirs = np.einsum("wscr,s,c->w", levels, [1, -1], book.sig_vec)
    agree = np.array_equal(held, (closest == codes).ravel()) and np.array_equal(
        abs(theirs - wanted[some, 0]), abs(closest - codes).ravel()[some]
    )
    whole = exact + search / len(some) * np.count_nonzero(~held)
    row(f"R{rows}C{slices}", f"{ours:.3f}", f"{ours + programming:.3f}", exact, round(whole), "yes" if agree else "NO")


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    np.bool8, builtins.Tuple = np.bool_, tuple  # their code is older than numpy 2, and lacks an import
    heading(
        "Grouping", "Closest values, s", "With levels", "Their table search", "With their exhaustive one", "Same errors"
    )
    for grouping in ((1, 4), (2, 2)):
        compare(*grouping)
