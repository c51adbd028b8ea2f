# The provider sees the library as any user does, and ONNX Runtime only through the table that it is handed.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_ep_c_api.h HINTS ENV ONNXRUNTIME_HOME ${PROJECT_SOURCE_DIR}/.onnxruntime
          PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session onnxruntime)
if(NOT ONNXRUNTIME_INCLUDE)
  message(STATUS "No headers of ONNX Runtime 1.23 or later, so its provider is left out: see docs/onnxruntime.md")
  return()
endif()

file(GLOB provider_sources CONFIGURE_DEPENDS *.c)
add_library(kiln_onnxruntime MODULE ${provider_sources})
target_include_directories(kiln_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(kiln_onnxruntime PRIVATE kiln Threads::Threads)
# ONNX Runtime fixes the callbacks' parameters. Sessions and tensors can outlive the library's registration.
target_compile_options(kiln_onnxruntime PRIVATE -Wno-unused-parameter)
target_link_options(kiln_onnxruntime PRIVATE LINKER:-z,nodelete)
set_target_properties(kiln_onnxruntime PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
install(TARGETS kiln_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
