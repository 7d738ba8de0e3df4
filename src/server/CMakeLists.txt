find_path(BOOST_HEADERS boost/beast.hpp REQUIRED)  # the headers-only package has no CMake files
find_package(nlohmann_json REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(spdlog REQUIRED)

moebius_layer(USES moebius::engine moebius::text
              PRIVATE nlohmann_json::nlohmann_json prometheus-cpp::core spdlog::spdlog Threads::Threads)
target_include_directories(moebius_server SYSTEM PRIVATE "${BOOST_HEADERS}")
target_compile_definitions(moebius_server PRIVATE BOOST_ASIO_NO_DEPRECATED MOEBIUS_VERSION="${PROJECT_VERSION}")

# The page's files become one string: index.html, with each @name@ replaced by the file of that name.
foreach(part style.css text.js api.js feed.js charts.js board.js notice.js keys.js pins.js chat.js start.js index.html)
  file(READ "page/${part}" "${part}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "page/${part}")
endforeach()
string(CONFIGURE "${index.html}" page @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT [[R"moebius_page(@page@)moebius_page"]] @ONLY)
set_property(SOURCE page.cpp PROPERTY INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")
