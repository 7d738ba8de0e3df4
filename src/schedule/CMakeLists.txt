moebius_layer(USES moebius::layout PRIVATE boost_headers)
