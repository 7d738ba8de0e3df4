moebius_layer(USES moebius::engine PRIVATE moebius::bench)
