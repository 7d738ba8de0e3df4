moebius_layer(USES moebius::engine PRIVATE boost_headers)
