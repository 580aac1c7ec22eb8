// The part of HIP's C interface that Regard uses. The runtime is opened when first needed, so that the
// library builds without ROCm and loads where there is none.
#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace regard::hip {

using Error = int;
inline constexpr Error success = 0;
inline constexpr Error no_device = 100;

enum class CopyKind : int { to_host = 2, by_address = 4 };
enum class CaptureMode : int { global = 0, relaxed = 2 };
inline constexpr unsigned portable_and_mapped = 3;

// hipDeviceProp_t as of HIP 5, which later versions keep for the symbol that has no version suffix.
struct Properties {
  std::array<char, 256> name;
  size_t global_bytes;
  size_t shared_bytes_per_block;
  std::array<int, 16> unused_limits;
  int multiprocessors;
  int l2_bytes;
  std::array<int, 13> unused_features;
  std::array<char, 256> target;  // such as "gfx90a:sramecc+:xnack-"
  std::array<int, 128> room_for_the_rest;
};

struct Api {
  const char* (*error_string)(Error) = nullptr;
  Error (*take_last_error)() = nullptr;
  Error (*count_devices)(int* count) = nullptr;
  Error (*get_properties)(Properties*, int device) = nullptr;
  Error (*get_device)(int* device) = nullptr;
  Error (*set_device)(int device) = nullptr;

  Error (*load_module)(void** module, const void* code_object) = nullptr;
  Error (*get_function)(void** function, void* module, const char* name) = nullptr;
  Error (*launch)(void* function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                  unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream,
                  void** arguments, void** extra) = nullptr;

  Error (*fill_async)(void* memory, int value, size_t bytes, void* stream) = nullptr;
  Error (*copy_async)(void* to, const void* from, size_t bytes, CopyKind, void* stream) = nullptr;
  Error (*wait_for_stream)(void* stream) = nullptr;
  Error (*get_capture_status)(void* stream, int* status) = nullptr;
  Error (*exchange_capture_mode)(CaptureMode* mode) = nullptr;
  Error (*register_host_memory)(void* memory, size_t bytes, unsigned flags) = nullptr;
  Error (*get_device_pointer)(void** mapped, void* memory, unsigned flags) = nullptr;

  void* library = nullptr;  // for dlsym
  // Empty where all of the above can be called.
  std::string why_absent;
};

const Api& api();

}  // namespace regard::hip
