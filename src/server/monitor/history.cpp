#include "server/monitor/history.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <condition_variable>
#include <format>
#include <random>
#include <vector>

#include "server/admin/layout_control.h"

namespace moebius {
namespace {

constexpr auto kSampleEvery = std::chrono::milliseconds(250);
constexpr std::size_t kKeptSamples = std::chrono::minutes(10) / kSampleEvery;
constexpr std::size_t kMaxSwitches = 256;

template <typename Entry>
void push_bounded(std::deque<Entry>& entries, Entry entry, std::size_t most) {
  entries.push_back(std::move(entry));
  if (entries.size() > most) {
    entries.pop_front();
  }
}

template <typename Entry>
std::vector<Entry> later_than(const std::deque<Entry>& entries, double since) {
  return {std::ranges::upper_bound(entries, since, {}, &Entry::time), entries.end()};
}

}  // namespace

void History::start(const Engine& engine, double log_interval_seconds) {
  thread_ = std::jthread(
      [this, &engine, log_interval_seconds](const std::stop_token& stop) { keep(stop, engine, log_interval_seconds); });
}

void History::add_switch(const SwitchReport& report) {
  const std::scoped_lock lock(mutex_);
  push_bounded(switches_, {now(), report}, kMaxSwitches);
}

// It formats copies, because the engine's thread may be waiting to add a switch.
void History::write(JsonWriter& json, double since) const {
  std::unique_lock lock(mutex_);
  json.key("start_id").string(start_id_).key("now").number(now());
  const std::vector<Sample> samples = later_than(samples_, since);
  const std::vector<Switch> switches = later_than(switches_, since);
  lock.unlock();

  json.key("samples").begin_array();
  for (const Sample& sample : samples) {
    json.begin_object().key("time").number(sample.time).key("layout").string(sample.layout);
    json.key("running").number(sample.running).key("waiting").number(sample.waiting);
    json.key("prompt_tokens").number(sample.prompt_tokens);
    json.key("generated_tokens").number(sample.generated_tokens).end_object();
  }
  json.end_array().key("switches").begin_array();
  for (const Switch& entry : switches) {
    json.begin_object().key("time").number(entry.time).key("report");
    write_switch(json, entry.report);
    json.end_object();
  }
  json.end_array();
}

std::string History::random_id() {
  std::random_device entropy;
  return std::format("{:08x}{:08x}", entropy(), entropy());
}

void History::keep(const std::stop_token& stop, const Engine& engine, double log_interval_seconds) {
  std::mutex sleep_mutex;
  std::unique_lock sleep_lock(sleep_mutex);
  std::condition_variable_any sleep;
  Sample logged = add_sample(engine.status());
  while (!sleep.wait_for(sleep_lock, stop, kSampleEvery, [&stop] { return stop.stop_requested(); })) {
    const EngineStatus status = engine.status();
    const Sample sample = add_sample(status);
    const double seconds = sample.time - logged.time;
    if (log_interval_seconds == 0.0 || seconds < log_interval_seconds) {
      continue;
    }
    const auto prompt_tokens = static_cast<double>(sample.prompt_tokens - logged.prompt_tokens);
    const auto generated_tokens = static_cast<double>(sample.generated_tokens - logged.generated_tokens);
    if (prompt_tokens + generated_tokens + sample.running + sample.waiting > 0) {
      spdlog::info(
          "throughput: {:.1f} prompt and {:.1f} generated tokens/s; {} running, {} waiting; KV {:.1f}% full; {}",
          prompt_tokens / seconds, generated_tokens / seconds, sample.running, sample.waiting,
          100.0 * static_cast<double>(status.kv_pages_used) / static_cast<double>(status.kv_pages_total),
          sample.layout);
    }
    logged = sample;
  }
}

History::Sample History::add_sample(const EngineStatus& status) {
  const std::scoped_lock lock(mutex_);
  const Sample sample{.time = now(),
                      .layout = name(status.layout, status.rolling),
                      .running = status.running,
                      .waiting = status.waiting,
                      .prompt_tokens = status.prompt_tokens,
                      .generated_tokens = status.generated_tokens};
  push_bounded(samples_, sample, kKeptSamples);
  return sample;
}

}  // namespace moebius
