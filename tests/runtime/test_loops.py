"""The hint that kernels give LLVM about their loops."""

import numba
import numpy as np

from pgtorch._runtime.compiled import OPTIONS


def test_a_loop_of_unknown_length_is_not_unrolled():
    @numba.njit(**OPTIONS)
    def horner(coefficients, x):
        result = 0.0
        for coefficient in coefficients:
            result = result * x + coefficient
        return result

    assert horner(np.arange(1.0, 6), 10.0) == 12345
    code = horner.inspect_llvm(horner.signatures[0])
    assert "llvm.loop.unroll.runtime.disable" in code
    assert "xtraiter" not in code  # LLVM's name for the iterations left over from unrolling
