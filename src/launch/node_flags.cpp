#include "launch/node_flags.h"

#include <format>

#include "base/error.h"
#include "launch/foreign_options.h"
#include "launch/option_text.h"

namespace moebius {

void NodeFlags::set(std::string_view flag, const std::string& value) {
  if (is_among(flag, "--nnodes -n")) {
    nodes = value;
  } else if (is_among(flag, "--node-rank -r")) {
    node = value;
  } else if (flag == "--dist-init-addr") {
    address = value;
  } else if (is_among(flag, "--master-addr --data-parallel-address -dpa")) {
    host = value;
  } else if (is_among(flag, "--master-port --data-parallel-rpc-port -dpp")) {
    port = std::to_string(read_integer(value, {1, 65535, "a port from 1 to 65535"}));
  } else if (flag == "--headless") {
    headless = read_boolean(value);
  } else {
    first_replica = static_cast<int>(read_integer(value, range_from(0)));
  }
}

NodeFlags choose_nodes(NodeFlags flags, const ParallelSizes& sizes) {
  const int each = sizes.data_on_this_node.value_or(sizes.data);
  const int first = flags.first_replica.value_or(0);
  if (sizes.data % each != 0 || first % each != 0) {
    throw Error(
        "nodes of different sizes are not supported: --data-parallel-size-local must divide --data-parallel-size and "
        "--data-parallel-start-rank");
  }
  if (!flags.nodes && each != sizes.data) {
    flags.nodes = std::to_string(sizes.data / each);
  }
  if (!flags.node && first != 0) {
    flags.node = std::to_string(first / each);
  }
  if (flags.headless && flags.node.value_or("0") == "0") {
    throw Error("--headless is for the nodes after the first, which is the one that serves HTTP; give it --node-rank");
  }
  if (!flags.address && flags.host && flags.nodes.value_or("1") != "1") {
    const bool needs_brackets = flags.host->find(':') != std::string::npos && !flags.host->starts_with('[');
    flags.address = (needs_brackets ? "[" + *flags.host + "]" : *flags.host) + ":" + flags.port;
  }
  return flags;
}

}  // namespace moebius
