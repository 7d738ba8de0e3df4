// Turns vLLM's two ways of joining nodes into --nnodes, --node-rank and --dist-init-addr.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "launch/parallel_sizes.h"

namespace moebius {

struct NodeFlags {
  // As given, and their own flags refuse them if they are no numbers.
  std::optional<std::string> nodes;
  std::optional<std::string> node;
  std::optional<std::string> address;

  std::optional<std::string> host;
  std::string port = "29501";  // vLLM's default
  std::optional<int> first_replica;
  bool headless = false;

  // `flag` is one of our three, or has Verdict::kNodes. Throws an Error, which does not name it, if the value is wrong.
  void set(std::string_view flag, const std::string& value);
};

// Fills in the first three from the rest. Throws an Error if they contradict each other.
NodeFlags choose_nodes(NodeFlags flags, const ParallelSizes& sizes);

}  // namespace moebius
