moebius_layer(USES moebius::base PRIVATE boost_headers)
