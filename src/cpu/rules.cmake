# The loops here are written for the vectoriser, which must be free to turn branches into selections.
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.c)
set_source_files_properties(${cpu_sources} PROPERTIES
  COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>;-fno-math-errno;-fno-trapping-math;-fno-strict-aliasing")
# GCC would turn each clamp into several blends, and leave long chains of dependent instructions in a row.
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  set_property(SOURCE src/cpu/scalar.c APPEND PROPERTY COMPILE_OPTIONS
    -fno-thread-jumps -fno-tree-pre -fno-tree-sink -funroll-loops -fschedule-insns -fsched-pressure)
endif()
