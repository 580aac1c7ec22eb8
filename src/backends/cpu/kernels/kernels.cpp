// Compiled once for each instruction set, which REGARD_ISA names.
//
// Nothing here may use an inline function from outside that set's namespace unless it is always inlined, and
// so no container of the standard library: the linker could hand this copy to a processor that lacks the set.
#include "backends/cpu/kernels/decode.hpp"
#include "backends/cpu/kernels/prefill.hpp"
#include "backends/cpu/kernels/second.hpp"
#include "backends/cpu/kernels/tangent.hpp"

namespace regard::cpu {

namespace REGARD_ISA {
namespace {

void forward(const Call& call, const ForwardTask& task, Prefetcher& ahead) {
  if (call.operation == Operation::tangent) {
    Tangent(call, task, ahead).run();
  } else if (task.entry->decodes(call.problem)) {
    Decode(call, task, ahead).run();
  } else {
    Prefill(call, task, ahead).run();
  }
}

void backward(const Call& call, const BackwardTask& task, Prefetcher& ahead) {
  if (call.operation == Operation::second) {
    Second(call, task, ahead).run();
  } else {
    Backward(call, task, ahead).run();
  }
}

}  // namespace
}  // namespace REGARD_ISA

const Kernels REGARD_ISA_KERNELS = {
    .operand_bytes = sizeof(REGARD_ISA::Operand),
    // AVX-512's products need their panels in L2. L3 is fast enough for the narrower sets.
    .task_bytes = REGARD_ISA::lanes == 16 ? 384 << 10 : 1 << 20,
    .forward = REGARD_ISA::forward,
    .merge = REGARD_ISA::merge,
    .compute_deltas = REGARD_ISA::compute_deltas,
    .backward = REGARD_ISA::backward,
    .write_row = REGARD_ISA::write_row,
};

}  // namespace regard::cpu
