# Each test_*.c here is one cmocka program.
file(GLOB unit_tests CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS unit_tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} kiln_core cmocka)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
