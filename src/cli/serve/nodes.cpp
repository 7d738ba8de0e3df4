#include "cli/serve/nodes.h"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <format>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "cli/serve/stopping.h"
#include "model/architecture.h"
#include "model/quantized/names.h"

namespace moebius {
namespace {

constexpr std::chrono::seconds kLeadersNotice(2);
constexpr double kSilencesToJoin = 6.0;
constexpr std::string_view kOrAlone = "or pass --no-mpi to make each a server of its own";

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
std::unique_ptr<Network> join_or_exit(double silence_seconds) {
  const std::jthread deadline([seconds = kSilencesToJoin * silence_seconds](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    if (!std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                                [&] { return stop.stop_requested(); })) {
      spdlog::error("not all processes have joined after {:g} s; see their logs, or raise --heartbeat-timeout",
                    seconds);
      std::_Exit(EXIT_FAILURE);
    }
  });
  return std::make_unique<Network>(silence_seconds);
}

}  // namespace

std::unique_ptr<Network> join_processes(const NodeOptions& options) {
  const long processes = options.joins ? launched_processes() : 1;
  if (processes <= 1) {
    return nullptr;
  }
  if (processes > kMaxRanks || !std::has_single_bit(static_cast<unsigned>(processes))) {
    throw Error(std::format("a launcher started {} processes; start a power of two up to {}, {}", processes, kMaxRanks,
                            kOrAlone));
  }
  leave_a_keeper(options.silence_seconds);
  auto network = join_or_exit(options.silence_seconds);
  if (network->size() != processes) {
    throw Error(
        std::format("a launcher started {} processes, and MPI finds {}; use MPICH's mpiexec or srun --mpi=pmi2, {}",
                    processes, network->size(), kOrAlone));
  }
  return network;
}

void agree_on_launch(Network& network, const NodeOptions& options, const LaunchOptions& launch) {
  agree(network, {{"the version", std::string(version())}}, "install the same one everywhere");
  agree(network, options.flags, "give all of them the same flags");
  std::string device;
  all_or_none(&network, [&] { device = picks_gpu(launch.device) ? "a GPU" : "the CPU"; });
  agree(network, {{"the device", device}}, "show each of them a GPU, or pass --device cpu");

  if (launch.backend.ranks != 0 && launch.backend.ranks != network.size()) {
    throw Error(std::format("--ranks is {}, but each of the launcher's {} processes is one rank; leave it out",
                            launch.backend.ranks, network.size()));
  }
  if (launch.backend.transport == Transport::kDirect) {
    throw Error("--transport direct needs all ranks in one process; leave it out, or serve without the launcher");
  }
}

// In turns, so that processes which share a cache download nothing twice: the leader, each other machine's first
// process, and the rest.
std::filesystem::path fetch_model_together(Network& network, LaunchOptions& launch, const MemoryLimits& limits) {
  const int own_turn = network.leads() ? 0 : network.neighbours().front() == network.index() ? 1 : 2;
  std::filesystem::path folder;
  ModelSpec model;
  for (int turn = 0; turn <= 2; ++turn) {
    all_or_none(&network, [&] {
      if (turn == own_turn) {
        folder = fetch_model(launch, limits);
        model = read_model_spec(folder, launch.model_options());
      }
    });
  }
  Facts facts = architecture_of(model);
  facts.emplace_back("max_position_embeddings", std::to_string(model.max_positions));
  facts.emplace_back("the weights' formats", describe_formats(model));
  facts.emplace_back("the digest of each tensor's format", digest_formats(model));
  agree(network, facts, "give all of them the same model");
  if (!network.leads()) {
    launch.engine.runtime.progress = {};
  }
  return folder;
}

// Without destructors or exit handlers, which would wait for ranks, for MPI or for the driver.
void fail_together(Network& network, const std::string& cause) {
  network.fail(cause);
  std::this_thread::sleep_for(kLeadersNotice);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace moebius
