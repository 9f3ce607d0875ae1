# Finds the libraries that come from the system, and sets YAML_LIBRARY and XXHASH_INCLUDE_DIR.
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.11 QUIET)
find_package(yaml-cpp QUIET)
find_path(XXHASH_INCLUDE_DIR xxhash.h) # only the header is used
if(NOT nlohmann_json_FOUND OR NOT yaml-cpp_FOUND OR NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "Building gloam needs nlohmann/json 3.11 or later, yaml-cpp, and xxHash 0.8 or later. On Debian or "
                      "Ubuntu: apt install nlohmann-json3-dev libyaml-cpp-dev libxxhash-dev. If they are elsewhere, set "
                      "CMAKE_PREFIX_PATH.")
endif()

if(TARGET yaml-cpp::yaml-cpp) # its name from 0.8 on
  set(YAML_LIBRARY yaml-cpp::yaml-cpp)
else()
  set(YAML_LIBRARY yaml-cpp)
endif()

# A wheel goes to machines that have no yaml-cpp, so it takes the static library if that lies beside the shared one.
if(SKBUILD)
  get_target_property(yaml_file ${YAML_LIBRARY} LOCATION)
  cmake_path(REPLACE_FILENAME yaml_file libyaml-cpp.a)
  if(EXISTS "${yaml_file}")
    add_library(gloam_static_yaml INTERFACE)
    target_include_directories(gloam_static_yaml SYSTEM
                               INTERFACE $<TARGET_PROPERTY:${YAML_LIBRARY},INTERFACE_INCLUDE_DIRECTORIES>)
    target_link_libraries(gloam_static_yaml INTERFACE "${yaml_file}")
    set(YAML_LIBRARY gloam_static_yaml)
  else()
    message(NOTICE "There is no ${yaml_file}, so this wheel will need the shared yaml-cpp wherever it is installed.")
  endif()
endif()
