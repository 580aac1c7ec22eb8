regard_library_part(regard_semantics
  check_indices.cpp description.cpp features.cpp given_tensor.cpp resolve_segments.cpp validate_options.cpp
  validate_tensors.cpp views.cpp)
regard_compile_as_one(regard_semantics)
