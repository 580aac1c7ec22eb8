// The kernels' machine code, which the library carries compressed: one code object for each architecture.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace regard::hip {

struct CodeObject {
  std::string_view architecture;
  std::span<const unsigned char> gzip;

  std::vector<unsigned char> unpack() const;
};

// Defined in a file that cmake/Hip.cmake writes.
std::span<const CodeObject> code_objects();

// Null where it was not built.
const CodeObject* code_object_for(std::string_view architecture);

}  // namespace regard::hip
