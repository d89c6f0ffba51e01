"""Numba's compiler, told not to unroll loops whose length it does not know.

Most loops in the kernels run a handful of times. Unrolling them for long runs makes a first `train` compile for a
quarter longer, and gains nothing. Long loops are still vectorised.
"""

import functools
from typing import Any

from llvmlite import ir

from pgtorch._runtime.private import private

_NEEDED = "compiler_base", "pass_builder", "register_pass", "lower", "lowering_pass"


@functools.cache
def compiler_options() -> dict[str, Any]:
    """Empty, which means the stock compiler, if Numba has moved one of the names that this builds on."""
    found: list[Any] = [private(name) for name in _NEEDED]
    if None in found:
        return {}
    compiler_base, pass_builder, register_pass, lower, lowering_pass = found

    def post_lower(self: Any) -> None:
        """LLVM reads a loop's hints from the branch that closes it. Their list must begin with itself."""
        lower.post_lower(self)
        hints = ir.MDValue(self.module, [], str(len(self.module.metadata)))
        hints.operands = hints, self.module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch | ir.ConditionalBranch):
                block.terminator.set_metadata("llvm.loop", hints)

    hinting = type("Hinting", (lower,), {"post_lower": post_lower})
    own_pass = type("HintingPass", (lowering_pass,), {"_name": "pgtorch_lowering", "lowering_class": hinting})
    register_pass(mutates_CFG=True, analysis_only=False)(own_pass)

    def define_pipelines(self: Any) -> list[Any]:
        pipeline = pass_builder.define_nopython_pipeline(self.state)
        pipeline.passes = [(own_pass if step is lowering_pass else step, name) for step, name in pipeline.passes]
        pipeline.finalize()
        return [pipeline]

    return {"pipeline_class": type("Compiler", (compiler_base,), {"define_pipelines": define_pipelines})}
