#include "cli/demo/loopback_client.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/error.h"

namespace moebius {

namespace asio = boost::asio;
namespace http = boost::beast::http;

class LoopbackClient::Connection {
 public:
  explicit Connection(int port) : socket_(context_) {
    socket_.connect({asio::ip::address_v4::loopback(), static_cast<asio::ip::port_type>(port)});
  }

  // `on_body` sees what has come of the body, and may erase what it has used. Returns the rest.
  std::string exchange(std::string_view method, std::string_view path, const std::string& json,
                       const std::function<void(std::string&)>& on_body) {
    std::string request(method);
    request.append(" ").append(path).append(" HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n");
    request.append("Content-Length: ").append(std::to_string(json.size())).append("\r\n\r\n").append(json);
    asio::write(socket_, asio::buffer(request));

    http::response_parser<http::string_body> parser;
    auto& response = parser.get();
    while (!parser.is_done()) {
      http::read_some(socket_, inbox_, parser);
      on_body(response.body());
    }
    if (response.result() != http::status::ok) {
      throw Error("the server answered " + std::to_string(response.result_int()) + ": " + response.body());
    }
    return std::move(response.body());
  }

 private:
  asio::io_context context_;
  asio::ip::tcp::socket socket_;
  boost::beast::flat_buffer inbox_;
};

LoopbackClient::LoopbackClient(int port) : connection_(std::make_unique<Connection>(port)) {}

LoopbackClient::~LoopbackClient() = default;

std::string LoopbackClient::get(std::string_view path) {
  return connection_->exchange("GET", path, {}, [](std::string&) {});
}

void LoopbackClient::post_for_events(std::string_view path, const std::string& json,
                                     const std::function<void(std::string_view)>& on_event) {
  constexpr std::string_view kOpening = "data: ";
  constexpr std::string_view kClosing = "\n\n";
  connection_->exchange("POST", path, json, [&](std::string& body) {
    for (std::size_t end = body.find(kClosing); end != std::string::npos; end = body.find(kClosing)) {
      on_event(std::string_view(body).substr(0, end).substr(kOpening.size()));
      body.erase(0, end + kClosing.size());
    }
  });
}

}  // namespace moebius
