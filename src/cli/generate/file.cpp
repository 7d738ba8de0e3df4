#include "cli/generate/file.h"

#include <deque>
#include <format>
#include <utility>

#include "base/error.h"
#include "frontend/json/json_writer.h"
#include "frontend/json/request_fields.h"
#include "launch/progress_display.h"

namespace moebius {
namespace {

// Of open requests, and of results that wait behind an earlier line. A long reply idles the engine only past this.
constexpr std::size_t kMostHeldLineBytes = std::size_t{256} << 20U;
// Enough for every reading thread. How many choices these have is not known yet.
constexpr int kMostUnreadLines = 16;

class FileRun {
 public:
  FileRun(LocalClient& client, RequestFile& file, const std::function<void(std::string_view)>& write)
      : client_(client), file_(file), write_(write) {}

  void run() {
    show_progress();
    while (can_begin_line() || !slots_.empty()) {
      can_begin_line() ? begin_line(file_.take()) : client_.advance();
      write_ready_results();
    }
    if (failures_ > 0) {
      throw Error(std::format("{} of {} lines failed; the first is {}", failures_, finished_, first_failure_));
    }
  }

 private:
  struct Slot {
    std::uint64_t number;
    std::string custom_id;
    std::size_t bytes;
    std::size_t choices = 0;
    std::string result;   // empty while the request is open
    std::string failure;  // the error's message, if it has one
  };

  // Twice the slots, so that a request is ready whenever one frees up.
  [[nodiscard]] bool can_begin_line() const {
    return file_.has_more() && !engine_failed_ && unread_ < kMostUnreadLines && held_bytes_ < kMostHeldLineBytes &&
           open_choices_ < std::size_t{2} * client_.engine().capacity().slots;
  }

  void begin_line(RequestLine line) {
    Slot& slot = slots_.emplace_back(Slot{line.number, std::move(line.custom_id), line.body.size()});
    held_bytes_ += slot.bytes;
    if (line.error) {
      finish(slot, HttpStatus::kBadRequest, *line.error);
      return;
    }
    ++unread_;
    const auto on_read = [this, &slot](std::size_t choices) {
      --unread_;
      slot.choices = choices;
      open_choices_ += choices;
    };
    client_.send(line.endpoint, std::move(line.body),
                 {.on_read = on_read, .on_reply = std::bind_front(&FileRun::finish, this, std::ref(slot))});
  }

  void finish(Slot& slot, HttpStatus status, const std::string& reply) {
    JsonWriter json(slot.result);
    json.begin_object().key("line").number(slot.number).key("custom_id").raw(slot.custom_id).key("response");
    if (status == HttpStatus::kOk) {
      json.begin_object().key("status_code").number(static_cast<int>(status)).key("body").raw(reply).end_object();
      json.key("error").null();
    } else {
      json.null().key("error").raw(text_of(RequestFields(*parse_object(reply)).require("error")));
      slot.failure = error_message_in(reply);
      engine_failed_ = client_.engine().status().failure.has_value();
    }
    json.end_object();
    slot.result += '\n';

    open_choices_ -= slot.choices;
    held_bytes_ = held_bytes_ - slot.bytes + slot.result.size();
    ++finished_;
    show_progress();
  }

  void write_ready_results() {
    for (; !slots_.empty() && !slots_.front().result.empty(); slots_.pop_front()) {
      const Slot& slot = slots_.front();
      write_(slot.result);
      held_bytes_ -= slot.result.size();
      if (!slot.failure.empty() && failures_++ == 0) {
        first_failure_ = std::format("line {}: {}", slot.number, slot.failure);
      }
    }
  }

  void show_progress() const {
    if (const auto count = file_.count(); count && finished_ <= *count) {
      progress_("generating", finished_, *count);
    }
  }

  LocalClient& client_;
  RequestFile& file_;
  const std::function<void(std::string_view)>& write_;
  const Progress progress_ = make_progress_display("requests");

  std::deque<Slot> slots_;  // of the lines begun and not yet written; handlers refer to them, and a deque moves none
  int unread_ = 0;
  std::size_t open_choices_ = 0;
  std::size_t held_bytes_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t failures_ = 0;
  std::string first_failure_;
  bool engine_failed_ = false;
};

}  // namespace

void generate_file(LocalClient& client, RequestFile& file, const std::function<void(std::string_view)>& write) {
  FileRun(client, file, write).run();
}

}  // namespace moebius
