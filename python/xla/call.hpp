// A custom call, read into the structs of the C ABI.
//
// Its attributes `inputs` and `results` name the buffers, with commas between, and one more result is the
// workspace. `operation` and `device` say what to run and where. Every other attribute is an option, under
// its name in the table of arguments. Exported programs hold this form, so it may only grow.
#pragma once

#include <string>

#include "ffi.hpp"
#include "semantics/description.hpp"

namespace regard::xla {

regard_device_type device_type(const Attributes& attributes);

class Call {
 public:
  explicit Call(const Invocation& invocation);
  Call(const Call&) = delete;

  const regard_call* get() const { return &call_; }
  regard_device& device() { return structs_.problem.device; }

  // The plan cache's key, which covers everything but the tensors' addresses.
  size_t hash() const;

 private:
  struct Structs {
    regard_problem problem{sizeof(problem)};
    regard_outputs outputs{sizeof(outputs)};
    regard_gradients gradients{sizeof(gradients)};
    regard_tangents tangents{sizeof(tangents)};

    template <class T>
    T& field(Holder holder, size_t offset) {
      void* const holders[] = {&problem, &outputs, &gradients, &tangents};
      return *reinterpret_cast<T*>(static_cast<std::byte*>(holders[int(holder)]) + offset);
    }
  };

  void read_option(std::string_view name, const void* value);
  void read_buffers(std::string_view names, const Buffers& buffers);
  void read_frame(const Invocation& invocation);

  Structs structs_;
  std::string backend_, score_function_;
  regard_call call_{sizeof(call_), REGARD_FORWARD, &structs_.problem, &structs_.outputs};
};

}  // namespace regard::xla
