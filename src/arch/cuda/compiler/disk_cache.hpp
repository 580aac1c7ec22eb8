// Results that are slow to make, kept for later processes. No fault of the disk's is an error.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace regard::cuda {

uint64_t checksum_of(std::string_view bytes);

// What `make` returned for this key before, if a sound file of the user's own has it. Otherwise it calls
// that.
std::string cached_on_disk(std::string_view key, const std::function<std::string()>& make);

}  // namespace regard::cuda
