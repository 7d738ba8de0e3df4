#include "frontend/generation/mask_feed.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "frontend/generation/queue_limit.h"
#include "frontend/json/request_limits.h"

namespace moebius {
namespace {

constexpr int kMostStrands = 8;

// A usual mask takes well under a millisecond. After one that takes this long, the next queues with its like.
constexpr double kSlowMaskSeconds = 0.005;

// A choice that waits for its masks holds a slot in the engine, and one that has not begun holds none. So a strand
// begins with a few and takes on one more for each token, until a mask for each of them would take a round's time or
// the request has its share of the slots. Other requests then pass the choices that are left.
constexpr int kFirstChoices = 4;
constexpr double kRoundSeconds = 0.05;
constexpr double kShareOfSlots = 0.75;
constexpr double kWeightOfLastMask = 0.25;

std::atomic<std::int64_t> bytes_of_all_feeds = 0;

int share_of_slots(const Engine& engine) {
  return std::max(static_cast<int>(kShareOfSlots * engine.capacity().slots), 1);
}

}  // namespace

struct MaskFeed::Choice {
  std::unique_ptr<ReplyGuide> guide;  // from its beginning to its end
  int granted = 0;                    // tokens that the engine may make and that the guide has not seen
  std::size_t counted_bytes = 0;
  bool ended = false;
};

struct MaskFeed::Event {
  int choice = 0;
  std::optional<TokenId> token;  // or else it has ended
};

struct MaskFeed::Strand {
  std::mutex mutex;
  std::deque<Event> events;
  bool awake = true;  // at first, so that nothing is done until start()

  // These, and its choices, belong to the turn under way; while it sleeps, to whoever holds the mutex.
  std::unique_ptr<ReplyGuide> first_guide;  // until all its choices have begun
  int next_choice = 0;
  int open_choices = 0;
  int room = 0;
  double mask_seconds = 0.0;  // a moving mean
  WorkSize size = WorkSize::kSmall;
  std::size_t counted_bytes = 0;

  [[nodiscard]] bool may_begin_choice() const {
    return first_guide && (open_choices == 0 || (open_choices < room && open_choices * mask_seconds < kRoundSeconds));
  }
};

MaskFeed::MaskFeed(Engine& engine, Workers& workers, const ReplyGuide& guide, int choices, std::size_t admitted_bytes,
                   std::function<void(std::string)> on_failure)
    : engine_(engine),
      workers_(workers),
      free_tokens_(guide.free_tokens()),
      admitted_bytes_(admitted_bytes),
      on_failure_(std::move(on_failure)),
      choices_(choices),
      strands_(std::min({choices, kMostStrands, share_of_slots(engine)})),
      most_room_(share_of_slots(engine) / static_cast<int>(strands_.size())) {
  for (int index = 0; index < std::ssize(strands_); ++index) {
    Strand& strand = strands_[index];
    strand.first_guide = guide.copy();
    if (index > 0) {
      strand.first_guide->own_lexer();
    }
    strand.next_choice = index;
    strand.room = std::min(kFirstChoices, most_room_);
  }
}

MaskFeed::~MaskFeed() { bytes_of_all_feeds -= held_bytes_; }

void MaskFeed::start(std::vector<RequestId> ids) {
  ids_ = std::move(ids);
  for (Strand& strand : strands_) {
    while (free_tokens_ > 0 && strand.first_guide) {  // these need no mask yet, and so no thread
      begin_choice(strand);
    }
    wake(strand);
  }
}

void MaskFeed::advance(int choice, const Output& output) {
  if (!output.token && !output.finish) {
    return;
  }
  Strand& strand = strands_[choice % strands_.size()];
  std::unique_lock lock(strand.mutex);
  // Free text is most of a chat with tools, and costs less to follow here than to hand to a worker.
  if (!strand.awake && !output.finish && choices_[choice].guide->stays_free(output.token->token)) {
    choices_[choice].guide->accept(output.token->token);
    engine_.allow(ids_[choice], {});
    return;
  }
  strand.events.push_back({choice, output.finish ? std::nullopt : std::optional(output.token->token)});
  if (!std::exchange(strand.awake, true)) {
    lock.unlock();
    wake(strand);
  }
}

void MaskFeed::wake(Strand& strand) {
  workers_.post(TaskKind::kMask, strand.size, [self = shared_from_this(), &strand] {
    try {
      self->take_turn(strand);
    } catch (const std::exception& error) {
      self->on_failure_(error.what());  // the strand stays awake, and so has no more turns
    }
  });
}

// One mask at most, and then it queues again behind other requests'.
void MaskFeed::take_turn(Strand& strand) {
  const double start = now_seconds();
  std::unique_lock lock(strand.mutex);
  if (!strand.events.empty()) {
    const Event event = strand.events.front();
    strand.events.pop_front();
    lock.unlock();
    handle(strand, event);
    strand.mask_seconds += event.token ? kWeightOfLastMask * (now_seconds() - start - strand.mask_seconds) : 0.0;
  } else if (lock.unlock(); strand.may_begin_choice()) {
    begin_choice(strand);
  }
  const double seconds = std::max(now_seconds() - start, strand.mask_seconds);
  strand.size = seconds > kSlowMaskSeconds ? WorkSize::kMedium : WorkSize::kSmall;

  lock.lock();
  strand.awake = !strand.events.empty() || strand.may_begin_choice();
  if (strand.awake) {
    lock.unlock();
    wake(strand);
  }
}

void MaskFeed::begin_choice(Strand& strand) {
  const int choice = std::exchange(strand.next_choice, strand.next_choice + static_cast<int>(strands_.size()));
  const bool is_last = strand.next_choice >= std::ssize(choices_);
  std::unique_ptr<ReplyGuide> guide = is_last ? std::move(strand.first_guide) : strand.first_guide->copy();
  if (!choices_[choice].ended) {
    choices_[choice].guide = std::move(guide);
    ++strand.open_choices;
    grant(strand, choice);
  }
}

void MaskFeed::handle(Strand& strand, const Event& event) {
  Choice& choice = choices_[event.choice];
  strand.room = std::min(strand.room + 1, most_room_);
  if (event.token) {
    choice.guide->accept(*event.token);
    --choice.granted;
    grant(strand, event.choice);
    return;
  }
  choice.ended = true;
  strand.open_choices -= choice.guide ? 1 : 0;
  choice.guide.reset();
  count_memory(choice.counted_bytes, 0);
  if (strand.open_choices == 0 && !strand.first_guide) {
    count_memory(strand.counted_bytes, 0);
  }
}

void MaskFeed::grant(Strand& strand, int choice) {
  Choice& state = choices_[choice];
  for (const int free = state.guide->free_tokens(); state.granted < free; ++state.granted) {
    engine_.allow(ids_[choice], {});
  }
  if (state.granted == 0) {
    TokenBits allowed = state.guide->allowed();
    const GrammarMemory memory = state.guide->memory();
    count_memory(strand.counted_bytes, memory.lexer_bytes);
    count_memory(state.counted_bytes, memory.own_bytes);
    state.granted = 1;
    engine_.allow(ids_[choice], std::move(allowed));
  }
}

// The queue admits a request by an estimate. One that outgrows it may have only what the others leave.
void MaskFeed::count_memory(std::size_t& counted_bytes, std::size_t bytes) {
  const auto growth = static_cast<std::int64_t>(bytes) - static_cast<std::int64_t>(std::exchange(counted_bytes, bytes));
  const auto held = static_cast<std::size_t>(held_bytes_ += growth);
  const std::int64_t held_by_all = bytes_of_all_feeds += growth;
  if (growth > 0 && held > kMaxGrammarBytesInAll) {
    throw Error("it has come to take more than " + std::to_string(kMaxGrammarBytesInAll) +
                " bytes of memory: simplify it, or ask for fewer or shorter replies");
  }
  if (growth > 0 && held > admitted_bytes_ && held_by_all > QueueLimit::kMaxGrammarMemoryBytes) {
    throw Error("it needs more memory than other requests' grammars have left: simplify it, or try again later");
  }
}

}  // namespace moebius
