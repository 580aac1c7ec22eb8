// NVIDIA's run-time compiler. It is opened on first use, so the library loads without it.
#pragma once

#include <string>
#include <string_view>

namespace regard::cuda {

// Whether NVRTC is there, and makes machine code for the architecture: 90 for sm_90.
bool can_compile(int architecture);

// The two functions below need an architecture that `can_compile` accepts. This one describes everything
// besides the source that decides the machine code, for use in a cache key.
std::string describe_compiler(int architecture);

// Returns a cubin. The source may include `embedded_headers`.
std::string compile(std::string_view source, int architecture);

}  // namespace regard::cuda
