// The flags of a command that can span processes.
#pragma once

#include "cli/flags.h"
#include "cli/nodes/nodes.h"

namespace moebius {

void add_node_flags(CLI::App& command, NodeOptions& options);

// Once it has been parsed.
Facts flags_to_agree_on(const CLI::App& command);

// As add_command, with the flags above. Its options have a `launch`, or a `comparison` that has one.
template <typename Options, typename Result>
void add_spanning_command(CLI::App& parent, const std::string& name, const std::string& help, Action& action,
                          void (*add_flags)(CLI::App&, Options&), Result (*run)(const Options&)) {
  const auto options = std::make_shared<Options>();
  const auto nodes = std::make_shared<NodeOptions>();
  CLI::App& command = *parent.add_subcommand(name, help);
  add_flags(command, *options);
  add_node_flags(command, *nodes);
  command.final_callback([&action, &command, options, nodes, run] {
    nodes->flags = flags_to_agree_on(command);
    action = [options, nodes, run] {
      if constexpr (requires { options->launch; }) {
        run_across_nodes(*nodes, options->launch, [&] { run(*options); });
      } else {
        run_across_nodes(*nodes, options->comparison.launch, [&] { run(*options); });
      }
    };
  });
}

}  // namespace moebius
