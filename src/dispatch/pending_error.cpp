#include "dispatch/pending_error.hpp"

#include <atomic>
#include <map>
#include <mutex>

#include "dispatch/choose.hpp"

namespace regard {

IndexFault& pending_fault(regard_device device) {
  // A GPU's driver pins whole pages, and a forked child may not inherit them. So each fault has a page to
  // itself, of the largest usual size.
  struct alignas(64 << 10) Page {
    IndexFault fault;
  };
  // Only the emulator reports here. Calls on the CPU avoid the lock below, which a fork may leave held.
  static IndexFault of_host;
  if (device.type == REGARD_DEVICE_CPU) return of_host;

  static std::mutex mutex;
  static auto& pages = *new std::map<std::pair<regard_device_type, int32_t>, Page>;
  const std::scoped_lock lock(mutex);
  return pages[{device.type, device.index}].fault;
}

void throw_pending_error(regard_device device) {
  const std::atomic_ref<IndexFault> pending(pending_fault(device));
  // Reads before it clears, so that it never overwrites a first report that the GPU is storing just now.
  if (!pending.load()) return;
  if (const IndexFault fault = pending.exchange({})) {
    fail(REGARD_INVALID_VALUE, "an earlier call on ", device_type_names[device.type], ':', device.index,
         " gave NaN: ", describe(fault), ". REGARD_CHECK=1 makes such a call itself fail");
  }
}

}  // namespace regard
