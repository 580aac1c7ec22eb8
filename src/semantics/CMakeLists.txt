regard_library_part(regard_semantics
  argument.cpp check_indices.cpp resolve_segments.cpp validate_problem.cpp validate_results.cpp)
regard_compile_as_one(regard_semantics)
