// Compiled once for each instruction set, which REGARD_ISA names.
//
// Nothing here may use an inline function from outside that set's namespace unless it is always inlined, and
// so no container of the standard library: the linker could hand this copy to a processor that lacks the set.
#include "backends/cpu/kernels/backward.hpp"
#include "backends/cpu/kernels/forward.hpp"

namespace regard::cpu {

const Kernels REGARD_ISA_KERNELS = {
    .operand_bytes = sizeof(REGARD_ISA::Operand),
    .forward = REGARD_ISA::forward,
    .merge = REGARD_ISA::merge,
    .compute_deltas = REGARD_ISA::compute_deltas,
    .backward = REGARD_ISA::backward,
    .write_row = REGARD_ISA::write_row,
};

}  // namespace regard::cpu
