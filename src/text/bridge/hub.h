// The C interface of hub.rs.
#pragma once

#include <cstdint>

#include "text/bridge/bridge.h"

namespace moebius::bridge {

struct Download {
  Bytes endpoint;
  Bytes token;
  Bytes cache;
  Bytes model;
  Bytes revision;
  Bytes patterns;  // globs, one a line; one that matches no file is no error
  void* context;
  void (*progress)(void* context, std::uint64_t done_bytes, std::uint64_t total_bytes);  // on the calling thread
};

extern "C" {

// Answers with the snapshot's folder. Sets `http_status` if the hub refused.
bool moebius_hub_download(const Download* download, std::uint16_t* http_status, Reply reply);

}  // extern "C"

}  // namespace moebius::bridge
