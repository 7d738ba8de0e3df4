#include "engine/loop.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <iterator>
#include <utility>

#include "base/clock.h"
#include "base/error.h"

namespace moebius {
namespace {

constexpr double kGpuStallSeconds = 20.0;
constexpr double kCpuStallSeconds = 300.0;
static_assert(kGpuPeerDeadline.count() < kGpuStallSeconds && kCpuPeerDeadline.count() < kCpuStallSeconds);
constexpr std::chrono::seconds kStuckRankGrace(5);

}  // namespace

Engine::Loop::Loop(std::unique_ptr<Backend> backend, ModelSpec model, EngineOptions options)
    : model_(std::move(model)),
      options_(std::move(options)),
      stall_seconds_(
          options_.stall_seconds.value_or(backend->uses_host_memory() ? kCpuStallSeconds : kGpuStallSeconds)),
      ranks_(std::move(backend), model_, options_.runtime),
      scheduler_(capacity(), options_.runtime.deployment.first_layout, options_.prefix_cache),
      balancer_(model_, capacity().ranks, options_.balance_experts && capacity().runs(Layout::kEp)),
      status_{.layout = scheduler_.layout(),
              .pinned = options_.pinned || !capacity().switches(),
              .weight_version = std::make_shared<const std::string>(options_.weight_version)} {
  const DraftOptions& drafting = options_.runtime.deployment.drafting;
  scheduler_.speculate(make_drafter(drafting, capacity(), model_.vocabulary), drafting.adapts);
  scheduler_.take_masks_late();
  pin_ = status_.pinned ? std::optional(status_.layout) : std::nullopt;
}

void Engine::Loop::start() {
  std::future<void> ready = starting_.get_future();
  watchdog_.emplace(stall_seconds_, [this](const std::string& stall) {
    const bool is_known = watchdog_->has_lost_patience();
    ranks_.abort(stall);
    const std::string cause = is_known ? stall : ranks_.diagnose(stall);
    give_up(std::make_exception_ptr(Error(cause)), cause);
  });
  thread_ = std::thread([this] {
    run();
    ended_.set_value();
  });
  ready.get();
}

// The thread may be waiting for ranks that will never notice.
void Engine::Loop::fail_from_outside(std::string cause) {
  watchdog_->lose_patience(cause);
  mailbox_.post(FailCommand{std::move(cause)});
}

bool Engine::Loop::stop() {
  mailbox_.post(StopCommand{});
  const std::future<void> end = ended_.get_future();
  bool ended = false;
  do {
    ended = end.wait_for(kStuckRankGrace) == std::future_status::ready;
  } while (!ended && !watchdog_->has_taken_over() && !awaits_failed_ranks_);
  watchdog_->stop();
  ended ? thread_.join() : thread_.detach();
  return ended;
}

void Engine::Loop::run() {
  try {
    start_policy();
    start_balancing();
    publish();
    started_ = true;
    starting_.set_value();
    serve();
  } catch (const Watchdog::TakenOver&) {
    ranks_.await_end();  // the wait may have ended with the failure of a rank other than the stuck one
    return;
  } catch (const std::exception& error) {
    give_up(std::current_exception(), error.what());
    awaits_failed_ranks_ = true;
    ranks_.await_end();  // a rank that its peers gave up on may never be idle
    return;
  }
  turn_away(Finish::kCancelled, "it is shutting down");
}

void Engine::Loop::give_up(const std::exception_ptr& failure, const std::string& cause) {
  if (started_) {
    fail(cause);
  } else {
    starting_.set_exception(failure);
  }
}

void Engine::Loop::fail(const std::string& cause) {
  spdlog::error("the engine has stopped: {}", cause);
  status_.failure = cause;
  turn_away(Finish::kFailed, cause);
  if (options_.on_failure) {
    options_.on_failure(cause);
  }
  while (!stopping_) {
    mailbox_.wait(std::nullopt);
    turn_away(Finish::kFailed, cause);
  }
}

// Each turn collects one step. The next is on the device by then, and runs while this one's tokens are delivered
// and the one after it is planned.
void Engine::Loop::serve() {
  while (!stopping_) {
    if (!runs()) {
      settle();  // a switch that was asked for meanwhile
      await_command();
    } else if (scheduler_.load() == 0 && in_flight_.empty() && !scheduler_.rolling() && !is_off_pin() &&
               updates_.empty() && !balancer_.has_work()) {
      sleep_while_idle();
    }
    obey_commands();
    await_masks();
    if (stopping_ || !runs()) {
      continue;
    }

    consult_policy();
    launch_steps();
    if (scheduler_.has_open_step()) {
      close_step();
      continue;
    }
    if (in_flight_.empty() && scheduler_.load() > 0) {  // every request that could run awaits its mask
      mailbox_.wait(std::nullopt);
    }
    while (!in_flight_.empty() && !collect_next()) {
    }
  }
  while (!in_flight_.empty()) {
    collect_next();
  }
}

void Engine::Loop::obey_commands() {
  read_mailbox();
  while (!commands_.empty() && !stopping_) {
    if (!holds_back(commands_.front())) {
      obey(commands_.front());
    }
    commands_.pop_front();
    begin_due_updates();
    turn_away_if_unavailable();
  }
  begin_due_updates();
  turn_away_if_unavailable();
  deliver();
}

void Engine::Loop::sleep_while_idle() {
  refusal_logged_ = false;
  const auto deadline = policy_decides() ? policy_->idle_deadline_seconds(status_.layout, now_seconds()) : std::nullopt;
  if (!deadline) {
    mailbox_.wait(std::nullopt);
    return;
  }
  mailbox_.wait(std::chrono::duration<double>(*deadline - now_seconds()));
  read_mailbox();
  if (commands_.empty() && now_seconds() >= *deadline) {
    switch_by_policy("idle", SwitchMode::kPaused);
  }
}

void Engine::Loop::read_mailbox() {
  for (Command& command : mailbox_.take()) {
    commands_.push_back(std::move(command));
  }
}

void Engine::Loop::obey(Command& command) {
  if (auto* submit = std::get_if<SubmitCommand>(&command)) {
    const auto prompt_tokens = static_cast<int>(submit->request.prompt.size());
    scheduler_.add(submit->id, std::move(submit->request), outputs_);
    clients_.emplace(submit->id, Client{std::move(submit->sink), prompt_tokens, submit->seconds});
    last_id_ = std::max(last_id_, submit->id);
  } else if (const auto* cancel = std::get_if<CancelCommand>(&command)) {
    scheduler_.cancel(cancel->id, outputs_);
  } else if (auto* allow = std::get_if<AllowCommand>(&command)) {
    scheduler_.allow(allow->id, std::move(allow->mask));
  } else if (auto* layout = std::get_if<LayoutCommand>(&command)) {
    deliver();
    set_layout(*layout);
  } else if (auto* action = std::get_if<ControlCommand>(&command)) {
    control(*action);
  } else if (const auto* failure = std::get_if<FailCommand>(&command)) {
    throw Error(failure->cause);
  } else {
    stopping_ = true;
  }
}

void Engine::Loop::launch_steps() {
  while (scheduler_.steps_in_flight() < RankGroup::kMaxStepsInFlight && !scheduler_.has_open_step()) {
    move_before_step();
    balance_before_step();
    std::optional<StepPlan> plan = scheduler_.plan_step();
    if (!plan && scheduler_.needs_tp()) {  // planning may have promoted a long request
      move_before_step();
      plan = scheduler_.plan_step();
    }
    if (!plan) {
      break;
    }
    for (const Admitted& admitted : scheduler_.last_admitted()) {
      Client& client = clients_.at(admitted.id);
      client.queue_seconds = client.queue_seconds.value_or(now_seconds() - client.submit_seconds);
    }
    in_flight_.emplace_back(StepInFlight{
        .work = work_of(*plan), .layout = scheduler_.rolling() ? std::nullopt : std::optional(scheduler_.layout())});
    watchdog_->watch([this, &plan] {
      ranks_.launch(std::make_shared<const StepPlan>(std::move(*plan)));
      return true;
    });
  }
  publish();
}

bool Engine::Loop::collect_next() {
  const auto next = in_flight_.front();
  in_flight_.pop_front();
  if (const auto* move = std::get_if<MoveInFlight>(&next)) {
    collect_move(*move);
    return false;
  }
  if (std::holds_alternative<BalancingInFlight>(next)) {
    collect_balancing();
    return false;
  }
  collect_step(std::get<StepInFlight>(next));
  return true;
}

void Engine::Loop::collect_step(const StepInFlight& step) {
  const StepResult result = watchdog_->watch([this] { return ranks_.collect(); });
  scheduler_.apply(result, outputs_);
  ++status_.steps;
  status_.device_seconds += result.device_seconds;
  status_.launch_seconds += result.launch_seconds;
  status_.experts_used += result.experts_used;
  deliver();
  last_step_seconds_ = result.device_seconds;
  if (step.work.all.prompt_tokens == 0.0) {
    last_decode_seconds_ = result.device_seconds;
  }
  balancer_.observe_step(result.device_seconds);
  // While a layout is pinned the other is never tried, and nothing would keep the rule's idea of it from drifting.
  if (policy_decides() && step.layout) {
    policy_->rule().observe_step(*step.layout, {with_drafts(step.work, result), result.device_seconds});
  }
}

void Engine::Loop::publish() {
  status_.running = scheduler_.running();
  status_.waiting = scheduler_.waiting() + held_requests_;
  status_.kv_pages_used = scheduler_.used_pages();
  status_.kv_pages_cached = scheduler_.cached_pages();
  status_.states_used = scheduler_.used_states();
  status_.states_cached = scheduler_.cached_states();
  status_.states_total = capacity().total_states(scheduler_.layout());
  status_.kv_pages_total = capacity().total_pages(scheduler_.layout());
  for (int rank = 0; rank < capacity().ranks; ++rank) {
    status_.kv_share_by_rank[rank] = scheduler_.used_share(rank);
  }
  status_.rolling = scheduler_.rolling() ||
                    std::ranges::any_of(switches_, [](const OpenSwitch& open) { return open.report.moves > 1; });
  status_.preemptions = scheduler_.preemptions();
  status_.drafting = scheduler_.draft_counts();
  mailbox_.publish(status_, last_id_);
}

void Engine::Loop::deliver() {
  for (Output& output : outputs_) {
    status_.generated_tokens += output.token ? 1 : 0;
    output.weight_version = status_.weight_version;
    if (Client& client = clients_.at(output.id); !std::exchange(client.has_heard, true)) {
      output.queue_seconds = client.queue_seconds;
      if (output.token || !output.prompt.empty()) {
        status_.prompt_tokens += client.prompt_tokens;
        status_.cached_prompt_tokens += output.cached_tokens;
      }
    }
  }
  publish();
  for (Output& output : outputs_) {
    const auto client = clients_.find(output.id);
    const bool is_final = output.finish.has_value();
    client->second.sink(std::move(output));
    if (is_final) {
      clients_.erase(client);
    }
  }
  outputs_.clear();
}

// Ends every open request and answers every command, those that the callbacks post included. It leaves the
// scheduler alone, which may be what broke.
void Engine::Loop::turn_away(Finish finish, const std::string& cause) {
  status_.running = 0;
  status_.waiting = 0;
  status_.kv_pages_used = 0;
  status_.states_used = 0;
  status_.kv_share_by_rank = {};
  std::ranges::move(std::exchange(held_, {}), std::back_inserter(commands_));
  std::ranges::move(std::exchange(updates_, {}), std::back_inserter(commands_));
  read_mailbox();
  do {
    std::vector<DoneCallback> callbacks;
    for (OpenSwitch& open : std::exchange(switches_, {})) {
      std::ranges::move(open.waiters, std::back_inserter(callbacks));
    }
    for (Command& command : std::exchange(commands_, {})) {
      if (auto* submit = std::get_if<SubmitCommand>(&command)) {
        clients_.emplace(submit->id, Client{std::move(submit->sink)});
        last_id_ = std::max(last_id_, submit->id);
      } else if (auto* layout = std::get_if<LayoutCommand>(&command)) {
        callbacks.push_back(std::move(layout->done));
      } else if (auto* action = std::get_if<ControlCommand>(&command)) {
        callbacks.push_back(std::move(action->done));
      }
      stopping_ = stopping_ || std::holds_alternative<StopCommand>(command);
    }
    mailbox_.publish(status_, last_id_);
    for (const auto& [id, client] : std::exchange(clients_, {})) {
      client.sink({.id = id, .layout = status_.layout, .finish = finish, .weight_version = status_.weight_version});
    }
    for (const DoneCallback& done : callbacks) {
      done("the engine has stopped: " + cause);
    }
    read_mailbox();
  } while (!commands_.empty());
}

}  // namespace moebius
