#include "cli/nodes/flags.h"

#include "base/error.h"
#include "launch/foreign_options.h"

namespace moebius {

void add_node_flags(CLI::App& command, NodeOptions& options) {
  const CLI::Validator seconds = within(1, 86'400, "from 1 to 86400 seconds");
  const auto set_leader = [&options](const std::string& text) {
    try {
      options.leader = parse_address(text);
    } catch (const Error& error) {
      throw CLI::ValidationError("--dist-init-addr", error.what());
    }
  };
  command.option_defaults()->group("Across nodes");
  command.add_option("--nnodes", options.nodes, "How many nodes to join, without a launcher")
      ->check(CLI::IsMember({1, 2, 4, 8, 16, 32}))
      ->capture_default_str();
  command.add_option("--node-rank", options.node, "Which of them this is, from 0")
      ->check(at_least(0))
      ->capture_default_str();
  command.add_option_function<std::string>("--dist-init-addr", set_leader, "Where the nodes meet: a port of node 0")
      ->type_name("HOST:PORT");
  command
      .add_option("--dist-timeout", options.join_seconds,
                  "Seconds to wait for the others to start (default: 600; 60 under a launcher)")
      ->check(seconds);
  command.add_option("--heartbeat-timeout", options.silence_seconds, "Seconds after which a silent process has failed")
      ->check(seconds)
      ->capture_default_str();
  command.add_flag("--allow-unauthenticated-nodes", options.allows_unauthenticated,
                   "Let any machine on a private network join, without MOEBIUS_JOIN_KEY");
  command.add_flag_callback(
      "--no-mpi", [&options] { options.joins_launcher = false; }, "Stay apart from a launcher's other processes");
}

// Paths and addresses may differ between machines, and only the leader has clients. A difference is logged, and sent to
// whoever tries to join, so no key may be here.
Facts flags_to_agree_on(const CLI::App& command) {
  Facts flags{{"the command", command.get_name()}};
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_name();
    if (option->count() > 0 && !is_among(option->get_group(), "HTTP Chats Operation") &&
        !is_among(name, "MODEL --download-dir --node-rank --dist-init-addr --dist-timeout")) {
      flags.emplace_back(name, option->results().back());
    }
  }
  return flags;
}

}  // namespace moebius
