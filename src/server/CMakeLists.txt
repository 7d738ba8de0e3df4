find_package(nlohmann_json REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(simdutf REQUIRED)
find_package(spdlog REQUIRED)

moebius_layer(USES moebius::frontend moebius::http
              PRIVATE nlohmann_json::nlohmann_json prometheus-cpp::core simdutf::simdutf spdlog::spdlog)
target_compile_definitions(moebius_server PRIVATE MOEBIUS_VERSION="${PROJECT_VERSION}")

# The page's files become one string: index.html, with each @name@ replaced by the file of that name.
foreach(part style.css text.js api.js feed.js charts.js board.js notice.js keys.js pins.js chat.js start.js index.html)
  file(READ "monitor/page/${part}" "${part}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "monitor/page/${part}")
endforeach()
string(CONFIGURE "${index.html}" page @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT [[R"moebius_page(@page@)moebius_page"]] @ONLY)
set_property(SOURCE monitor/page.cpp PROPERTY INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")
