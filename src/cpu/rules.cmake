# The loops here are written for the vectoriser, which must be free to turn branches into selections.
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.c)
set_source_files_properties(${cpu_sources} PROPERTIES
  COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>;-fno-math-errno;-fno-trapping-math;-fno-strict-aliasing")
