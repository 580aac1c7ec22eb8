// The part of XLA's foreign function interface, version 0.3, that the handler uses.
//
// It is a stable C ABI, so declaring it here spares every build the download of jaxlib for one header.
// tests/python/xla_layout.cpp holds these declarations to the installed jaxlib's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace regard::xla {

inline constexpr int major_version = 0;
inline constexpr int minor_version = 3;
inline constexpr uint32_t may_be_captured = 1;  // a handler's trait

enum class ExtensionKind : int32_t { metadata = 1 };
enum class Stage : int32_t { initialize = 2, execute = 3 };
enum class AttributeKind : int32_t { array = 1, scalar = 3, string = 4 };
enum class Element : int32_t {
  boolean = 1,
  int32 = 4,
  int64 = 5,
  uint32 = 8,
  float16 = 10,
  float32 = 11,
  float64 = 12,
  bfloat16 = 16,
  e4m3 = 20
};
enum class ErrorCode : int32_t {
  invalid_argument = 3,
  resource_exhausted = 8,
  unimplemented = 12,
  internal = 13
};

struct Error;
struct Context;

struct Extension {
  size_t size;
  ExtensionKind kind;
  Extension* next;
};

// Most structs begin with this.
struct Header {
  size_t size;
  Extension* extensions;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

// A call that carries this asks about the handler, and runs nothing.
struct MetadataRequest {
  Extension extension;
  Metadata* answer;
};

struct Buffer {
  Header header;
  Element element;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int32_t* kinds;
  Buffer** buffers;
};

struct String {
  const char* text;
  size_t length;
};

struct Scalar {
  Element element;
  const void* value;
};

struct Array {
  Element element;
  size_t count;
  const void* data;
};

struct Attributes {
  Header header;
  int64_t count;
  const AttributeKind* kinds;
  String** names;
  void** values;
};

struct NewError {
  Header header;
  const char* message;
  ErrorCode code;
};

// The arguments of an API function that reads one value from the context.
template <class Answer>
struct Question {
  Header header;
  Context* context;
  Answer answer;
};

struct Allocation {
  Header header;
  Context* context;
  size_t bytes;
  size_t alignment;
  void* data;
};

struct Release {
  Header header;
  Context* context;
  size_t bytes;
  void* data;
};

// XLA's table of functions. The skipped entries are those that the handler does not call.
struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  const void* skipped[3];
  Error* (*stream)(Question<void*>*);
  const void* also_skipped[4];
  Error* (*allocate)(Allocation*);
  Error* (*release)(Release*);
  const void* last_skipped[6];
  Error* (*device_index)(Question<int32_t>*);
};

// One call of a handler: XLA's `XLA_FFI_CallFrame`.
struct Invocation {
  Header header;
  const Api* api;
  Context* context;
  Stage stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace regard::xla
