#include "dispatch/pending_error.hpp"

#include <atomic>
#include <map>
#include <mutex>

#include "dispatch/choose.hpp"

namespace regard {

IndexFault& pending_fault(regard_device device) {
  // A GPU's driver pins whole pages, and may keep them from a forked child. This is the largest usual size.
  struct alignas(64 << 10) Page {
    IndexFault fault;
  };
  // Only the emulator reports here. Calls on the CPU take no lock, which a fork might leave held.
  static IndexFault of_host;
  if (device.type == REGARD_DEVICE_CPU) return of_host;

  static std::mutex mutex;
  static auto& pages = *new std::map<std::pair<regard_device_type, int32_t>, Page>;
  const std::scoped_lock lock(mutex);
  return pages[{device.type, device.index}].fault;
}

void throw_pending_error(regard_device device) {
  const std::atomic_ref<IndexFault> pending(pending_fault(device));
  // Writing only after a read has found something leaves a report that is on its way alone.
  if (!pending.load()) return;
  if (const IndexFault fault = pending.exchange({})) {
    fail(REGARD_INVALID_VALUE, "an earlier call on ", device_type_names[device.type], ':', device.index,
         " gave NaN: ", describe(fault), ". REGARD_CHECK=1 makes such a call itself fail");
  }
}

}  // namespace regard
