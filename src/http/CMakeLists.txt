find_package(OpenSSL REQUIRED)

moebius_layer(USES moebius::base PRIVATE boost_headers OpenSSL::SSL)
