find_package(GTest REQUIRED)

add_subdirectory(unit)
add_subdirectory(engine)
add_subdirectory(emulator)
add_subdirectory(mock_gpu)
add_subdirectory(gpu)
add_subdirectory(fuzz)
add_subdirectory(memcheck)
