#include "frontend/generation/formatted_reply.h"

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace moebius {
namespace {

class FormattedReply : public ReplySink {
 public:
  FormattedReply(GenerationRequest& request, std::shared_ptr<Responder> responder)
      : responder_(std::move(responder)), format_(std::move(request.format)) {
    format_->identify(request.request_id);
  }

  void fail(const ApiError& error) override { error.send(*responder_, format_->error_form()); }

  [[nodiscard]] bool repeats_prompt() const override { return format_->repeats_prompt(); }
  void on_abandon(std::function<void()> cancel) override { responder_->on_abandon(std::move(cancel)); }
  void run_quick(std::function<void()> work) override { responder_->run_quick(std::move(work)); }

 protected:
  const std::shared_ptr<Responder> responder_;
  const std::unique_ptr<ReplyFormat> format_;
};

class WholeReply final : public FormattedReply {
 public:
  WholeReply(GenerationRequest& request, std::shared_ptr<Responder> responder)
      : FormattedReply(request, std::move(responder)), pieces_(request.requests.size()) {}

  void add(int choice, Piece piece) override { pieces_[choice].push_back(std::move(piece)); }
  void finish() override { responder_->respond(HttpStatus::kOk, format_->whole(pieces_)); }

 private:
  std::vector<std::vector<Piece>> pieces_;  // of each choice
};

class StreamedReply final : public FormattedReply {
 public:
  using FormattedReply::FormattedReply;

  void begin() override {
    responder_->begin_events();
    has_begun_ = true;
  }

  void add(int choice, Piece piece) override { format_->append_events(choice, piece, events_); }

  void flush() override {
    gather();
    if (!events_.empty()) {
      responder_->send_events(std::exchange(events_, {}), false);
    }
  }

  void finish() override {
    gather();
    format_->append_last_events(events_);
    end_stream();
  }

  void fail(const ApiError& error) override {
    if (!has_begun_) {
      FormattedReply::fail(error);
      return;
    }
    gather();
    format_->append_error(error, events_);
    end_stream();
  }

 private:
  void gather() {
    if (!responder_->is_behind()) {
      format_->append_gathered_events(events_);
    }
  }

  void end_stream() { responder_->send_events(std::move(events_.append(format_->terminator())), true); }

  bool has_begun_ = false;
  std::string events_;  // not yet sent
};

}  // namespace

std::shared_ptr<ReplySink> make_formatted_reply(GenerationRequest& request, std::shared_ptr<Responder> responder) {
  if (request.stream) {
    return std::make_shared<StreamedReply>(request, std::move(responder));
  }
  return std::make_shared<WholeReply>(request, std::move(responder));
}

}  // namespace moebius
