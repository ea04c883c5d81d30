add_executable(link-tests delivery.c economy.c endings.c garbage.c rig.c ../unit/unit.c)
target_link_libraries(link-tests link)
add_dependencies(test-programs link-tests)
