# A stand-in for nvJPEG, in a folder of its own: only the tests that ask for it find it.
if(NVJPEG_INCLUDE AND TARGET emulated_driver)
  add_library(emulated_nvjpeg SHARED nvjpeg.c)
  target_include_directories(emulated_nvjpeg SYSTEM PRIVATE ${CUDA_INCLUDE} ${NVJPEG_INCLUDE})
  target_compile_options(emulated_nvjpeg PRIVATE -Wno-unused-parameter)
  target_link_libraries(emulated_nvjpeg JPEG::JPEG emulated_driver)
  set_target_properties(emulated_nvjpeg PROPERTIES OUTPUT_NAME nvjpeg SOVERSION 13 C_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator/nvjpeg)
endif()
