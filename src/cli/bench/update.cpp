#include "cli/bench/update.h"

#include <algorithm>
#include <format>

#include "bench/update_timing.h"
#include "cli/bench/systems.h"

namespace moebius {

void bench_update(const BenchUpdateOptions& options) {
  constexpr int kUnusedKvTokens = 4096;
  LaunchOptions launch = options.launch;
  DeploymentOptions& deployment = launch.engine.runtime.deployment;
  launch.engine.pinned = true;
  launch.engine.policy.high = 1;  // a threshold that is given needs no calibration
  launch.engine.runtime.graphs = false;
  deployment.kv_cache_tokens = deployment.kv_cache_tokens.value_or(kUnusedKvTokens);
  deployment.max_model_len = deployment.max_model_len.value_or(kPageTokens);
  deployment.max_num_seqs = std::min(deployment.max_num_seqs, kMaxLocalRanks);
  auto [owned, folder] = prepare_launch(launch);
  Backend& backend = *owned;
  const std::vector<std::string> layouts(options.layouts.begin(),
                                         backend.ranks() == 1 ? options.layouts.begin() + 1 : options.layouts.end());
  deployment.first_layout = static_layout(layouts.front()).value();
  deployment.switching = layouts.size() > 1;

  const double ceiling = backend.measure_ceilings().copy_bytes_per_second;
  Engine engine(std::move(owned), read_model_spec(folder, launch.model_options()), launch.engine);
  BenchTrainer trainer(engine, backend, options.dtype);
  Report report(options.json);
  report.say(std::format("{}\n{} tensors of {:.2f} GB. A plain copy reads and writes {:.1f} GB/s",
                         backend.description(), trainer.tensors(), static_cast<double>(trainer.sent_bytes()) / 1e9,
                         ceiling / 1e9));
  report.set("hardware", backend.description());
  report.set("tensors", trainer.tensors());
  report.set("sent_bytes", trainer.sent_bytes());
  report.set("kept_bytes", trainer.kept_bytes());
  report.set("copy_bytes_per_second", ceiling);
  report.begin_table("cases", {{"layout", "layout"},
                               {"bucket MiB", "bucket_mib"},
                               {"buckets", "buckets"},
                               {"first ms", "first_seconds", 1, 1e3},
                               {"later ms", "seconds", 1, 1e3},
                               {"   GB/s", "bytes_per_second", 1, 1e-9},
                               {"% of a copy", "share_of_copy", 1, 100}});
  for (const std::string& layout : layouts) {
    for (const int mib : options.bucket_mib) {
      const UpdateTiming timing =
          trainer.time(static_layout(layout).value(), static_cast<std::uint64_t>(mib) << 20U, options.rounds);
      const double rate = (static_cast<double>(trainer.sent_bytes()) + trainer.kept_bytes()) / timing.seconds;
      report.add_row({{"layout", layout},
                      {"bucket_mib", mib},
                      {"buckets", timing.buckets},
                      {"first_seconds", timing.first_seconds},
                      {"seconds", timing.seconds},
                      {"bytes_per_second", rate},
                      {"share_of_copy", rate / ceiling}});
    }
  }
  report.finish();
}

}  // namespace moebius
