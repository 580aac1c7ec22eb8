#include "dispatch/run.hpp"

#include <algorithm>
#include <cstdio>
#include <vector>

#include "base/environment.hpp"
#include "semantics/check_indices.hpp"

namespace regard {
namespace {

// OpenMP ends the process where it cannot start a thread. No result depends on the count.
constexpr int64_t most_threads = 1024;

Execution validate_execution(const regard_execution& given, size_t bytes_needed) {
  if (given.threads < 0)
    fail(REGARD_INVALID_VALUE, "threads is ", given.threads, ", but must not be negative");
  if (given.workspace_bytes < bytes_needed) {
    fail(REGARD_INVALID_VALUE, "workspace_bytes is ", given.workspace_bytes, ", but this call needs ",
         bytes_needed, ", as regard_get_plan tells");
  }
  const auto address = reinterpret_cast<uintptr_t>(given.workspace);
  if (bytes_needed > 0 && (address == 0 || address % REGARD_WORKSPACE_ALIGNMENT != 0)) {
    fail(REGARD_INVALID_VALUE, "workspace is at ", given.workspace, ", but must be memory aligned to ",
         int{REGARD_WORKSPACE_ALIGNMENT}, " bytes");
  }
  return {given.stream, given.workspace, static_cast<int>(std::min(given.threads, most_threads))};
}

void check_indices_on_device(const Call& call, void* stream) {
  const Readback readback = readback_for(call.device.type);
  if (readback.is_capturing(call.device.index, stream)) return;

  // Each view is pointed at a host copy of all that it spans.
  std::vector<std::vector<std::byte>> copies;
  const auto fetch = [&](IndexView& view, int64_t rows, int64_t columns) {
    if (!view.given() || rows == 0 || columns == 0) return;
    const int64_t size = size_of(view.dtype);
    const int64_t down = (rows - 1) * view.outer_stride * size;
    const int64_t across = (columns - 1) * view.inner_stride * size;
    const int64_t lowest = std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0);
    std::vector<std::byte>& copy = copies.emplace_back(std::abs(down) + std::abs(across) + size);
    readback.copy(call.device.index, stream, static_cast<const std::byte*>(view.data) + lowest, copy.data(),
                  copy.size());
    view.data = copy.data() - lowest;
  };
  Problem problem = call.problem;
  for (Side* side : {&problem.queries, &problem.keys}) {
    fetch(side->offsets, int64_t{problem.batch} + 1, 1);
    fetch(side->lengths, problem.batch, 1);
    fetch(side->segment_ids, problem.batch, side->max_length);
    fetch(side->positions, problem.batch, side->max_length);
  }
  if (problem.paging.page_size > 0) {
    fetch(problem.paging.table, problem.batch, problem.keys.capacity / problem.paging.page_size);
  }
  check_indices(problem);
}

void log_choice(const Call& call, const Choice& choice) {
  const Problem& problem = call.problem;
  const std::string line =
      sentence("regard: ", call.pass == Pass::forward ? "forward" : "backward", " on ",
               device_type_name(call.device.type), ':', call.device.index, ", ", name_of(problem.q.dtype),
               ", batch ", problem.batch, ", heads ", problem.heads, '/', problem.kv_heads, ", tokens ",
               problem.queries.capacity, '/', problem.keys.capacity, ", dims ", problem.dim, '/',
               problem.dim_v, ": ", choice.name, " (", choice.backend->kernel_name(call), ")\n");
  std::fputs(line.c_str(), stderr);
}

}  // namespace

void run(const Call& call, const Request& request, const regard_execution& execution) {
  const Choice choice = choose(call, request);
  const Execution checked = validate_execution(execution, choice.backend->workspace_bytes(call));
  if (call.device.type == REGARD_DEVICE_CPU) {
    check_indices(call.problem);
  } else if (environment_flag("REGARD_CHECK")) {
    check_indices_on_device(call, checked.stream);
  }
  if (environment_flag("REGARD_LOG")) log_choice(call, choice);
  choice.backend->run(call, checked);
}

}  // namespace regard
