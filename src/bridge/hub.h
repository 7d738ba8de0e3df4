// The C interface of hub.rs. A call blocks, and makes its callbacks on the calling thread.
#pragma once

#include <cstdint>

#include "bridge/bridge.h"

namespace moebius::bridge {

struct Hub {
  Bytes endpoint;
  Bytes token;
  Bytes origin;  // for the user agent; may be empty
  Bytes model;
  std::uint32_t timeout_seconds;  // for an answer, and for each further piece of it
  bool retries;
  void (*warn)(Bytes message);
};

struct HubDownload {
  Bytes commit;
  Bytes name;
  std::uint64_t size;
  Bytes hash;  // as for moebius_hub_has_hash; if empty, only the size is checked
  Bytes lock;
  Bytes partial;  // where the bytes collect, and stay for the next try
  Bytes destination;
  void* context;
  bool (*go_on)(void* context, std::uint64_t done_bytes);  // also asked while waiting
};

extern "C" {

// Answers with the hub's `sha` for the revision. A refusal's reason begins "HTTP 404 RevisionNotFound", or the like.
bool moebius_hub_commit(const Hub* hub, Bytes revision, Reply reply);

// Answers with all the commit's files, in the format of huggingface_hub's `trees/COMMIT.json`.
bool moebius_hub_listing(const Hub* hub, Bytes commit, Reply reply);

// Leaves the true file at the destination. On failure nothing else is there.
bool moebius_hub_download(const Hub* hub, const HubDownload* download, Reply reply);

// `hash` is a SHA-256, or the SHA-1 that git gives a blob, in hexadecimal.
bool moebius_hub_has_hash(Bytes path, Bytes hash, bool* matches, Reply reply);

}  // extern "C"

}  // namespace moebius::bridge
