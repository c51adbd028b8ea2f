# libFuzzer targets. They are linked when clang has -fsanitize=fuzzer-no-link in CMAKE_C_FLAGS, and otherwise
# only compiled, so that the linters see them.
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS targets)
  get_filename_component(name ${source} NAME_WE)
  if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
    add_executable(${name} ${source})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT ${source})
  endif()
  target_link_libraries(${name} PRIVATE kiln_core)
endforeach()
