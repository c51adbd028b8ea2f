# The command sees the library as any user does: through include/ and libkiln.so.
file(GLOB cli_sources CONFIGURE_DEPENDS *.c)
add_executable(kiln_cli ${cli_sources})
target_link_libraries(kiln_cli PRIVATE kiln ${JANSSON_ARCHIVE} m Threads::Threads)
# Tables of options leave out the fields that a row does not use.
target_compile_options(kiln_cli PRIVATE -Wno-missing-field-initializers)
include(GNUInstallDirs)
set_target_properties(kiln_cli PROPERTIES OUTPUT_NAME kiln RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")

# Under this name the program is `kiln trtexec`.
file(CREATE_LINK kiln ${PROJECT_BINARY_DIR}/kiln-trtexec SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/kiln-trtexec TYPE BIN)
