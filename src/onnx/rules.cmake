find_program(PROTOC_C protoc-c REQUIRED)
find_library(PROTOBUF_C libprotobuf-c.a REQUIRED)
add_custom_command(OUTPUT onnx.pb-c.c onnx.pb-c.h DEPENDS ${CMAKE_CURRENT_LIST_DIR}/onnx.proto
  COMMAND ${PROTOC_C} --proto_path=${CMAKE_CURRENT_LIST_DIR} --c_out=. onnx.proto)
target_sources(kiln_core PRIVATE onnx.pb-c.c onnx.pb-c.h)
target_include_directories(kiln_core SYSTEM PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(kiln_core PUBLIC ${PROTOBUF_C})
# Debian's archive goes into a shared library only with its symbols hidden.
target_link_options(kiln_core INTERFACE LINKER:--exclude-libs,libprotobuf-c.a)
