# table.cpp is not here: regard_link_parts compiles it for each library, with that library's switches.
regard_library_part(regard_dispatch append.cpp choose.cpp pending_error.cpp planned_call.cpp)
regard_compile_as_one(regard_dispatch)
