#include "cli/nodes/joining.h"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <format>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "base/limits.h"
#include "cli/serve/stopping.h"
#include "launch/devices.h"
#include "network/mpi_wire.h"
#include "network/rendezvous.h"

namespace moebius {
namespace {

// A launcher starts all at once, whereas a node may yet have to be scheduled and to pull its image.
constexpr double kSilencesToJoin = 6.0;
constexpr double kRendezvousSeconds = 600.0;
constexpr std::string_view kOrAlone = "or pass --no-mpi to have each run by itself";

// Asked of the environment, so that a server on its own never loads MPI.
long launched_processes() {
  for (const char* name : {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) {
      return std::strtol(value, nullptr, 10);
    }
  }
  if (std::getenv("PMI_PORT") != nullptr) {
    throw Error(std::format("a launcher did not say how many processes it started; drop its -pmi-port, {}", kOrAlone));
  }
  return 1;
}

// A launcher may kill all the processes when one dies, and their clients would never learn why. So the process that it
// started only keeps a child, which does the work, and holds back the news of the child's death until the others have
// noticed it. Returns in the child.
void leave_a_keeper(double silence_seconds) {
  const pid_t child = fork();
  if (child < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot fork");
  }
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return;
  }
  relay_stop_signals_to(child);
  std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status)) {
    spdlog::error("the process of pid {} was killed by signal {}", child, WTERMSIG(status));
    std::this_thread::sleep_for(std::chrono::duration<double>(silence_seconds) + kLeadersNotice);
  }
  std::_Exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
}

// MPI waits for ever for a process that has ended before joining, as one does that has a bad flag.
std::unique_ptr<Network> start_mpi_or_exit(const NodeOptions& options) {
  const double seconds = options.join_seconds.value_or(kSilencesToJoin * options.silence_seconds);
  const std::jthread deadline([seconds](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    if (!std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                                [&] { return stop.stop_requested(); })) {
      spdlog::error("not all processes have joined after {:g} s; see their logs, or raise --dist-timeout", seconds);
      std::_Exit(EXIT_FAILURE);
    }
  });
  return std::make_unique<Network>(start_mpi(), options.silence_seconds);
}

std::unique_ptr<Network> join_launched(const NodeOptions& options, long processes) {
  if (processes > kMaxRanks || !std::has_single_bit(static_cast<unsigned>(processes))) {
    throw Error(std::format("a launcher started {} processes; start a power of two up to {}, {}", processes, kMaxRanks,
                            kOrAlone));
  }
  leave_a_keeper(options.silence_seconds);
  auto network = start_mpi_or_exit(options);
  if (network->size() != processes) {
    throw Error(std::format(
        "a launcher started {} processes, and MPI finds {}; use that MPI's own launcher, or srun --mpi=pmi2 for MPICH "
        "and --mpi=pmix for Open MPI, {}",
        processes, network->size(), kOrAlone));
  }
  if (network->leads()) {
    outlive_parent();  // a keeper that dies with its child holds nothing back
  }
  return network;
}

// Every node checks this, so that none waits for a leader that has refused to start, or follows a stranger.
std::string join_key(const NodeOptions& options, const Address& leader) {
  const char* variable = std::getenv("MOEBIUS_JOIN_KEY");
  std::string key = variable == nullptr ? "" : variable;
  if (options.allows_unauthenticated) {
    if (!key.empty()) {
      throw Error("--allow-unauthenticated-nodes would open what MOEBIUS_JOIN_KEY guards; give only one of them");
    }
    spdlog::warn(
        "with --allow-unauthenticated-nodes, whoever reaches {} over a private network can join as a node and read the "
        "prompts",
        leader.text());
  } else if (key.empty() && (options.has_api_keys || !leader.is_loopback())) {
    throw Error(
        std::format("whoever reaches {} could join as a node and read the prompts; set MOEBIUS_JOIN_KEY to the same "
                    "secret on every "
                    "node, such as one from `openssl rand -hex 32`, or on a network that you trust, give them all "
                    "--allow-unauthenticated-nodes",
                    leader.text()));
  }
  return key;
}

std::unique_ptr<Network> join_nodes(const NodeOptions& options) {
  if (!options.leader) {
    throw Error("--nnodes needs --dist-init-addr, which is an address and a free port of node 0");
  }
  handle_stop_signals();  // a container's first process ignores those that it does not handle
  const Rendezvous rendezvous{.nodes = options.nodes,
                              .node = options.node,
                              .leader = *options.leader,
                              .timeout_seconds = options.join_seconds.value_or(kRendezvousSeconds),
                              .key = join_key(options, *options.leader),
                              .version = std::string(version()),
                              .flags = options.flags,
                              .note = [](const std::string& text) { spdlog::info("{}", text); },
                              .warn = [](const std::string& text) { spdlog::warn("{}", text); }};
  return std::make_unique<Network>(meet(rendezvous), options.silence_seconds);
}

}  // namespace

std::unique_ptr<Network> join_processes(const NodeOptions& options) {
  if (options.node >= options.nodes) {
    throw Error(std::format("--node-rank is {}, and must be below --nnodes, which is {}", options.node, options.nodes));
  }
  if (options.nodes > 1) {
    return join_nodes(options);
  }
  const long processes = options.joins_launcher ? launched_processes() : 1;
  return processes > 1 ? join_launched(options, processes) : nullptr;
}

}  // namespace moebius
