// Keeps compiled kernels on disk for later processes. A failure to read or write is never an error.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace regard::cuda {

uint64_t checksum_of(std::string_view bytes);

// Returns the value stored under `key`, if an undamaged file that only this user can write holds it.
// Otherwise it calls `make`, and stores the result.
std::string cached_on_disk(std::string_view key, const std::function<std::string()>& make);

}  // namespace regard::cuda
