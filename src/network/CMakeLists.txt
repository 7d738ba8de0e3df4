moebius_layer(USES moebius::base PRIVATE boost_headers Threads::Threads ${CMAKE_DL_LIBS})
