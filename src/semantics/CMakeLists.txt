regard_library_part(regard_semantics
  append_on_host.cpp check_indices.cpp description.cpp features.cpp given_tensor.cpp
  parse_score_function.cpp resolve_segments.cpp validate_append.cpp validate_options.cpp validate_presence.cpp
  validate_tensors.cpp views.cpp)
regard_compile_as_one(regard_semantics)
