// From what the user asks for to what the ranks can hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "layout/capacity.h"
#include "layout/draft_options.h"
#include "layout/layout.h"
#include "layout/memory_map.h"
#include "layout/sharding.h"
#include "model/spec.h"

namespace moebius {

// How a switch's bytes reach their ranks.
enum class Transfer : std::uint8_t {
  kDirect,
  kStaged,          // packed, sent and unpacked through a bounded buffer, as collectives do
  kDoubleBuffered,  // the same with buffers that take turns, so that ranks wait less
};

// Unset values are chosen to fit.
struct DeploymentOptions {
  Layout first_layout = Layout::kTp;
  bool switching = true;  // if not, only first_layout is ever run, and the memory saved goes to KV
  std::optional<int> max_model_len;
  int max_num_seqs = 2048;
  std::optional<int> max_num_batched_tokens;
  std::optional<std::int64_t> kv_cache_tokens;  // the total under EP
  std::optional<int> state_cache_size;          // in states, likewise
  KvFormat kv_format = KvFormat::kBf16;
  Transfer transfer = Transfer::kDirect;
  bool record_routed_experts = false;
  std::optional<bool> gathers;  // see layout/gathering.h
  DraftOptions drafting;
};

struct Hardware {
  int ranks = 1;
  std::size_t max_arena_bytes = 0;
  bool uses_host_memory = false;  // then steps and the KV cache are modest unless the user says otherwise
  std::function<Reserved(const Sharding&, const Capacity&)> reserved;
};

struct Deployment {
  ModelSpec model;
  Sharding sharding;
  Capacity capacity;
  MemoryMap memory;
};

// Throws an Error with the remedy if an option is out of range, or the model or a set option does not fit.
Deployment fit_deployment(const ModelSpec& model, const DeploymentOptions& options, const Hardware& hardware);

constexpr double to_gib(std::size_t bytes) { return static_cast<double>(bytes) / 0x1p30; }

}  // namespace moebius
