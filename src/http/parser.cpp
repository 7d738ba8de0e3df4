#include "http/parser.h"

#include <algorithm>
#include <boost/beast/http/parser.hpp>
#include <cstdint>
#include <random>
#include <string_view>
#include <utility>

namespace moebius {
namespace {

namespace http = boost::beast::http;
using boost::system::error_code;

constexpr std::size_t kMaxRequestIdBytes = 128;

// An id goes into the reply's head, its JSON and the log, so one that would need escaping there is replaced.
std::string request_id_from(std::string_view given) {
  const auto is_plain = [](char letter) { return letter > ' ' && letter <= '~' && letter != '"' && letter != '\\'; };
  if (!given.empty() && given.size() <= kMaxRequestIdBytes && std::ranges::all_of(given, is_plain)) {
    return std::string(given);
  }
  thread_local std::mt19937_64 generator = [] {
    std::random_device entropy;
    return std::mt19937_64((std::uint64_t{entropy()} << 32U) | entropy());
  }();
  std::string id(32, '0');
  std::ranges::generate(id, [] { return "0123456789abcdef"[generator() % 16]; });
  return id;
}

UnreadableRequest explain(error_code error, const HttpLimits& limits) {
  if (error == http::error::body_limit) {
    return {HttpStatus::kContentTooLarge, "the body is larger than " + std::to_string(limits.body_bytes) + " bytes"};
  }
  if (error == http::error::header_limit) {
    return {HttpStatus::kHeadTooLarge, "the headers are larger than " + std::to_string(limits.head_bytes) + " bytes"};
  }
  return {HttpStatus::kBadRequest, "malformed HTTP: " + error.message()};
}

}  // namespace

// Unlike Beast's string_body, it sets no memory aside for a length that has only been announced.
struct GrowingBody {
  struct value_type {
    std::string text;
    bool discard = false;
  };

  class reader {
   public:
    template <typename Header>
    reader(const Header&, value_type& body) : body_(body) {}

    static void init(const boost::optional<std::uint64_t>&, error_code&) {}
    static void finish(error_code&) {}

    std::size_t put(boost::asio::const_buffer bytes, error_code&) {
      if (!body_.discard) {
        body_.text.append(static_cast<const char*>(bytes.data()), bytes.size());
      }
      return bytes.size();
    }

   private:
    value_type& body_;
  };
};

struct RequestParser::Beast : http::request_parser<GrowingBody> {};

RequestParser::RequestParser(const HttpLimits& limits, ByteBudget& budget)
    : limits_(limits), beast_(std::make_unique<Beast>()), lease_(std::make_shared<ByteBudget::Lease>(budget)) {
  beast_->header_limit(limits.head_bytes);
  beast_->body_limit(limits.body_bytes);
}

RequestParser::~RequestParser() = default;

void RequestParser::parse(std::string& inbox) {
  if (parsed_bytes_ == 0) {  // some clients end a body with a line break that its length leaves out (RFC 9112, 2.2)
    inbox.erase(0, inbox.find_first_not_of("\r\n"));
  }
  const bool had_head = has_head();
  std::size_t used = 0;
  error_code error;
  while (!error && used < inbox.size() && !is_done() && has_head() == had_head) {
    used += beast_->put(boost::asio::buffer(inbox) + used, error);
  }
  inbox.erase(0, used);
  parsed_bytes_ += used;
  unparsed_bytes_ = inbox.size();
  head_bytes_ += had_head ? 0 : used;

  // Beast would wait for ever for the end of the line that announces a chunk.
  if (error == http::error::need_more && inbox.size() > limits_.head_bytes) {
    error = http::error::header_limit;
  }
  if (error && error != http::error::need_more) {
    throw explain(error, limits_);
  }
  if (!lease_->grow_to(head_bytes_ + beast_->get().body().text.size() + inbox.size())) {
    throw UnreadableRequest(HttpStatus::kTooManyRequests, "too many large requests are arriving at once; try again");
  }
}

bool RequestParser::has_head() const { return beast_->is_header_done(); }

bool RequestParser::is_done() const { return beast_->is_done(); }

HttpHead RequestParser::head() const {
  const auto& request = beast_->get();
  const std::string_view target = request.target();
  const std::size_t mark = target.find('?');
  return {.method = request.method_string(),
          .path = std::string(target.substr(0, mark)),
          .query = std::string(mark == std::string_view::npos ? "" : target.substr(mark + 1)),
          .request_id = request_id_from(request["X-Request-Id"]),
          .host = request[http::field::host],
          .origin = request[http::field::origin],
          .fetch_site = request["Sec-Fetch-Site"],
          .user_agent = request[http::field::user_agent],
          .authorization = request[http::field::authorization],
          .api_key = request["X-Api-Key"]};
}

ReplyFraming RequestParser::framing() const {
  const auto& request = beast_->get();
  return {.keep_alive = request.keep_alive(),
          .chunked = request.version() >= 11,
          .head_only = request.method() == http::verb::head};
}

bool RequestParser::awaits_continue() const {
  return !is_done() && boost::beast::iequals(beast_->get()[http::field::expect], "100-continue");
}

void RequestParser::discard_body() { beast_->get().body().discard = true; }

HttpBody RequestParser::take_body() { return {std::move(beast_->get().body().text), lease_}; }

}  // namespace moebius
