regard_library_part(regard_semantics
  argument.cpp check_indices.cpp resolve_segments.cpp validate_problem.cpp validate_results.cpp)
