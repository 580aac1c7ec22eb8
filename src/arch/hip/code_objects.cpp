#include "arch/hip/code_objects.hpp"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/error.hpp"

namespace regard::hip {

std::vector<unsigned char> CodeObject::unpack() const {
  uint32_t size = 0;  // with which a gzip file ends
  std::memcpy(&size, gzip.last(sizeof(size)).data(), sizeof(size));
  std::vector<unsigned char> code(size);

  constexpr int expect_gzip = 16;
  z_stream stream{.next_in = gzip.data(),
                  .avail_in = static_cast<uInt>(gzip.size()),
                  .next_out = code.data(),
                  .avail_out = size};
  int result = inflateInit2(&stream, MAX_WBITS + expect_gzip);
  if (result == Z_OK) result = inflate(&stream, Z_FINISH);
  inflateEnd(&stream);
  if (result != Z_STREAM_END) {
    fail(REGARD_INTERNAL_ERROR, "the kernels for ", architecture, " cannot be unpacked: ", zError(result));
  }
  return code;
}

const CodeObject* code_object_for(std::string_view architecture) {
  const std::span<const CodeObject> all = code_objects();
  const auto found = std::ranges::find(all, architecture, &CodeObject::architecture);
  return found != all.end() ? &*found : nullptr;
}

}  // namespace regard::hip
