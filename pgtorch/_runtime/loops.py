"""Numba's compiler, with loops left as they are written.

Most loops in the kernels run a handful of times. LLVM would unroll each for long runs, and the extra branches cost a
tenth of the time to run, and more of the time to compile. Long loops are still vectorised.
"""

from typing import Any

from llvmlite import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering


class _Lower(Lower):  # type: ignore[misc]
    def post_lower(self) -> None:
        """LLVM reads a loop's hints from the branch that closes it. Their list must begin with itself."""
        super().post_lower()
        hints = ir.MDValue(self.module, [], str(len(self.module.metadata)))
        hints.operands = hints, self.module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch | ir.ConditionalBranch):
                block.terminator.set_metadata("llvm.loop", hints)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):  # type: ignore[misc]
    _name = "pgtorch_lowering"
    lowering_class = _Lower


class Compiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [(_Lowering if step is NativeLowering else step, name) for step, name in pipeline.passes]
        pipeline.finalize()
        return [pipeline]
