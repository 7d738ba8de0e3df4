// A hub on a loopback port that serves one model, as much of the protocol as a download needs. Like some mirrors, it
// lists no hashes. tests/support/stand_in_hub.py has them, and fails on demand.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace moebius {

class FakeHub {
 public:
  static constexpr const char* kModel = "owner/model";
  // The commit of `main`, and that of the tags `v1` and `refs/pr/1`. Both have the same files.
  static constexpr const char* kMainCommit = "cccccccccccccccccccccccccccccccccccccccc";
  static constexpr const char* kTaggedCommit = "1111111111111111111111111111111111111111";

  // With a `gate_token`, files go only to those who show it.
  explicit FakeHub(std::map<std::string, std::string> files, std::string gate_token = {});
  ~FakeHub();

  [[nodiscard]] std::string endpoint() const { return "http://127.0.0.1:" + std::to_string(port_); }

  // The files sent since the last call.
  std::vector<std::string> take_downloads();

  // From now on, connections are refused.
  void go_down();

 private:
  void serve();
  std::string answer(const std::string& request);

  std::map<std::string, std::string> files_;
  std::string gate_token_;
  int listener_;
  int port_ = 0;
  std::mutex mutex_;
  std::vector<std::string> downloads_;
  std::thread thread_;
};

}  // namespace moebius
