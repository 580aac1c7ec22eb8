// Compiles only where python/xla/ffi.hpp agrees with the header of the installed jaxlib.
#include "ffi.hpp"
#include "xla/ffi/api/c_api.h"

using namespace regard::xla;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                                \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == XLA_FFI_##theirs)

SAME_VALUE(major_version, API_MAJOR);
static_assert(minor_version <= XLA_FFI_API_MINOR);
SAME_VALUE(may_be_captured, HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
SAME_VALUE(ExtensionKind::metadata, Extension_Metadata);
SAME_VALUE(AttributeKind::array, AttrType_ARRAY);
SAME_VALUE(Stage::initialize, ExecutionStage_INITIALIZE);
SAME_VALUE(Stage::execute, ExecutionStage_EXECUTE);
SAME_VALUE(AttributeKind::scalar, AttrType_SCALAR);
SAME_VALUE(AttributeKind::string, AttrType_STRING);
SAME_VALUE(Element::boolean, DataType_PRED);
SAME_VALUE(Element::int32, DataType_S32);
SAME_VALUE(Element::int64, DataType_S64);
SAME_VALUE(Element::uint32, DataType_U32);
SAME_VALUE(Element::float16, DataType_F16);
SAME_VALUE(Element::float32, DataType_F32);
SAME_VALUE(Element::float64, DataType_F64);
SAME_VALUE(Element::bfloat16, DataType_BF16);
SAME_VALUE(Element::e4m3, DataType_F8E4M3FN);
SAME_VALUE(ErrorCode::invalid_argument, Error_Code_INVALID_ARGUMENT);
SAME_VALUE(ErrorCode::resource_exhausted, Error_Code_RESOURCE_EXHAUSTED);
SAME_VALUE(ErrorCode::unimplemented, Error_Code_UNIMPLEMENTED);
SAME_VALUE(ErrorCode::internal, Error_Code_INTERNAL);

SAME_FIELD(Header, extensions, CallFrame, extension_start);
SAME_FIELD(Version, major, Api_Version, major_version);
SAME_FIELD(Version, minor, Api_Version, minor_version);
SAME_FIELD(Metadata, version, Metadata, api_version);
SAME_FIELD(Metadata, traits, Metadata, traits);
SAME_FIELD(MetadataRequest, extension.kind, Metadata_Extension, extension_base.type);
SAME_FIELD(MetadataRequest, answer, Metadata_Extension, metadata);
SAME_FIELD(Buffer, element, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, rank, Buffer, rank);
SAME_FIELD(Buffer, shape, Buffer, dims);
SAME_FIELD(Buffers, count, Args, size);
SAME_FIELD(Buffers, buffers, Args, args);
SAME_FIELD(Buffers, count, Rets, size);
SAME_FIELD(Buffers, buffers, Rets, rets);
SAME_FIELD(String, text, ByteSpan, ptr);
SAME_FIELD(String, length, ByteSpan, len);
SAME_FIELD(Scalar, element, Scalar, dtype);
SAME_FIELD(Scalar, value, Scalar, value);
SAME_FIELD(Array, element, Array, dtype);
SAME_FIELD(Array, count, Array, size);
SAME_FIELD(Array, data, Array, data);
SAME_FIELD(Attributes, count, Attrs, size);
SAME_FIELD(Attributes, kinds, Attrs, types);
SAME_FIELD(Attributes, names, Attrs, names);
SAME_FIELD(Attributes, values, Attrs, attrs);
SAME_FIELD(NewError, message, Error_Create_Args, message);
SAME_FIELD(NewError, code, Error_Create_Args, errc);
SAME_FIELD(Question<void*>, context, Stream_Get_Args, ctx);
SAME_FIELD(Question<void*>, answer, Stream_Get_Args, stream);
SAME_FIELD(Question<int32_t>, context, DeviceOrdinal_Get_Args, ctx);
SAME_FIELD(Question<int32_t>, answer, DeviceOrdinal_Get_Args, device_ordinal);
SAME_FIELD(Allocation, bytes, DeviceMemory_Allocate_Args, size);
SAME_FIELD(Allocation, alignment, DeviceMemory_Allocate_Args, alignment);
SAME_FIELD(Allocation, data, DeviceMemory_Allocate_Args, data);
SAME_FIELD(Release, bytes, DeviceMemory_Free_Args, size);
SAME_FIELD(Release, data, DeviceMemory_Free_Args, data);
SAME_FIELD(Api, allocate, Api, XLA_FFI_DeviceMemory_Allocate);
SAME_FIELD(Api, release, Api, XLA_FFI_DeviceMemory_Free);
SAME_FIELD(Api, new_error, Api, XLA_FFI_Error_Create);
SAME_FIELD(Api, stream, Api, XLA_FFI_Stream_Get);
SAME_FIELD(Api, device_index, Api, XLA_FFI_DeviceOrdinal_Get);
SAME_FIELD(Invocation, api, CallFrame, api);
SAME_FIELD(Invocation, context, CallFrame, ctx);
SAME_FIELD(Invocation, stage, CallFrame, stage);
SAME_FIELD(Invocation, arguments, CallFrame, args);
SAME_FIELD(Invocation, results, CallFrame, rets);
SAME_FIELD(Invocation, attributes, CallFrame, attrs);
