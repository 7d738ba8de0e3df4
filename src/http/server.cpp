// The thread sanitizer cannot model Asio's fences. Its queues' locks, which it does see, order the same accesses.
#ifdef __SANITIZE_THREAD__
#pragma GCC diagnostic ignored "-Wtsan"
#endif

#include "http/server.h"

#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "http/connection.h"

namespace moebius {
namespace {

using namespace http_detail;

constexpr auto kStopGrace = std::chrono::seconds(2);
constexpr auto kAcceptRetry = std::chrono::milliseconds(50);
constexpr auto kDeadlineChecks = std::chrono::milliseconds(500);
constexpr rlim_t kFilesForOtherUses = 256;

// Every stream is an open file, and the usual soft limit is 1,024. Returns how many connections that leaves room for.
int raise_open_file_limit(int wanted_connections) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t room = limit.rlim_cur - std::min(kFilesForOtherUses, limit.rlim_cur / 2);
  return static_cast<int>(std::min<rlim_t>(wanted_connections, room));
}

tcp::acceptor listen_on(asio::io_context& context, const std::string& host, int port) {
  try {
    const auto found = tcp::resolver(context).resolve(host, std::to_string(port), tcp::resolver::passive);
    tcp::acceptor acceptor(context, found.begin()->endpoint());
    // Linux cuts this to its own limit. Our headers' SOMAXCONN is 128, past which a burst waits seconds for TCP's
    // retries.
    acceptor.listen(std::numeric_limits<int>::max());
    return acceptor;
  } catch (const boost::system::system_error& error) {
    throw Error("cannot listen on " + host + ":" + std::to_string(port) + ": " + error.code().message() +
                "; choose another --host or --port");
  }
}

// A thread sends about 70,000 events a second.
std::deque<EventLoop> make_loops(int max_connections, const HttpLimits& limits) {
  const int count =
      limits.threads > 0 ? limits.threads : std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 4, 1, 4);
  std::deque<EventLoop> loops;
  for (int i = 0; i < count; ++i) {
    loops.emplace_back(std::max(max_connections / count, 1), limits.all_backlogs_bytes / count);
  }
  return loops;
}

// One timer for a whole event loop, so that sending a token touches none.
asio::awaitable<void> enforce_deadlines(EventLoop& loop) {
  asio::steady_timer timer(loop.context);
  for (error_code error; !error;) {
    const double now = now_seconds();
    for (Connection* connection : loop.registry.all()) {
      connection->enforce_deadlines(now);
    }
    timer.expires_after(kDeadlineChecks);
    co_await timer.async_wait(into(error));
  }
}

}  // namespace

class HttpServer::State {
 public:
  State(const std::string& host, int port, const HttpLimits& limits, const TlsFiles& tls)
      : commons_{.limits = limits, .tls = tls.certificate.empty() ? std::nullopt : std::optional(TlsContext(tls))},
        max_connections_(raise_open_file_limit(limits.connections)),
        loops_(make_loops(max_connections_, limits)),
        acceptor_(listen_on(loops_.front().context, host, port)),
        address_(acceptor_.local_endpoint()) {}

  [[nodiscard]] const tcp::endpoint& address() const { return address_; }
  [[nodiscard]] int max_connections() const { return max_connections_; }

  void start(HttpHandlers handlers) {
    commons_.handlers = std::move(handlers);
    asio::co_spawn(loops_.front().context, accept(), asio::detached);
    for (EventLoop& loop : loops_) {
      asio::co_spawn(loop.context, enforce_deadlines(loop), asio::detached);
      threads_.emplace_back([&loop] { loop.context.run(); });
    }
  }

  void stop_keeping_alive() { commons_.keep_alive = false; }

  void stop() {
    if (threads_.empty()) {
      return;
    }
    stop_keeping_alive();
    asio::post(loops_.front().context, [this] { wind_up(); });
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kStopGrace, [this] { return !accepting_ && open_connections_ == 0; });
    lock.unlock();
    for (EventLoop& loop : loops_) {
      loop.context.stop();
    }
    threads_.clear();
    // Those that outlasted the grace may hold handlers, which hold them.
    for (const EventLoop& loop : loops_) {
      std::ranges::for_each(loop.registry.all(), &Connection::close);
    }
  }

 private:
  asio::awaitable<void> accept() {
    asio::steady_timer pause(loops_.front().context);
    for (std::size_t turn = 0; acceptor_.is_open(); ++turn) {
      EventLoop& loop = loops_[turn % loops_.size()];
      tcp::socket socket(loop.context);
      error_code error;
      co_await acceptor_.async_accept(socket, into(error));
      if (acceptor_.is_open() && error) {  // out of files, most likely: clients wait in the backlog
        pause.expires_after(kAcceptRetry);
        co_await pause.async_wait(into(error));
      } else if (acceptor_.is_open()) {
        adopt(std::make_shared<Connection>(std::move(socket), loop, commons_), loop);
      }
    }
  }

  void adopt(const std::shared_ptr<Connection>& connection, EventLoop& loop) {
    {
      const std::scoped_lock lock(mutex_);
      ++open_connections_;
    }
    asio::co_spawn(loop.context, connection->serve(), [this, connection](const std::exception_ptr&) {
      connection->close();
      const std::scoped_lock lock(mutex_);
      --open_connections_;
      changed_.notify_all();
    });
  }

  void wind_up() {
    acceptor_.close();
    for (EventLoop& loop : loops_) {
      asio::post(loop.context, [&loop] {
        loop.stopping = true;
        std::ranges::for_each(loop.registry.all(), &Connection::wind_up);
      });
    }
    const std::scoped_lock lock(mutex_);
    accepting_ = false;
    changed_.notify_all();
  }

  Commons commons_;  // before the event loops, whose unfinished work holds some of the budget
  int max_connections_;
  std::deque<EventLoop> loops_;
  tcp::acceptor acceptor_;
  tcp::endpoint address_;

  std::mutex mutex_;
  std::condition_variable changed_;
  int open_connections_ = 0;
  bool accepting_ = true;

  std::vector<std::jthread> threads_;
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits, const TlsFiles& tls)
    : state_(std::make_unique<State>(host, port, limits, tls)) {}

HttpServer::~HttpServer() { stop(); }

int HttpServer::port() const { return state_->address().port(); }

bool HttpServer::is_on_loopback() const { return state_->address().address().is_loopback(); }

int HttpServer::max_connections() const { return state_->max_connections(); }

void HttpServer::start(HttpHandlers handlers) { state_->start(std::move(handlers)); }

void HttpServer::stop_keeping_alive() { state_->stop_keeping_alive(); }

void HttpServer::stop() { state_->stop(); }

}  // namespace moebius
