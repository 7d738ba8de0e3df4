#include "support/host_links.h"

#include <array>
#include <deque>
#include <utility>
#include <vector>

#include "backend/cpu/meeting.h"
#include "base/error.h"

namespace moebius {
namespace {

struct PostOffice {
  explicit PostOffice(const BackendOptions& options) : meeting(options.ranks, options.peer_deadline, false) {}

  cpu::Meeting meeting;
  std::array<std::array<std::deque<std::vector<std::byte>>, kMaxLocalRanks>, kMaxLocalRanks> boxes;  // [to][from]
};

class HostLinks final : public Links {
 public:
  HostLinks(Device& device, int rank, std::shared_ptr<PostOffice> office)
      : device_(device), rank_(rank), office_(std::move(office)) {}

  void begin(const Swap& swap) override { swap_ = swap; }

  void end() override {
    for (const auto& [peer, data, bytes] : swap_.sends) {
      device_.download(office_->boxes.at(peer)[rank_].emplace_back(bytes).data(), data, bytes);
    }
    device_.wait();
    office_->meeting.meet(rank_);
    for (const auto& [peer, data, bytes] : swap_.receives) {
      auto& box = office_->boxes[rank_].at(peer);
      check(!box.empty() && box.front().size() == bytes, "a rank receives what its peers send it");
      device_.upload(data, box.front().data(), bytes);
      device_.wait();
      box.pop_front();
    }
    office_->meeting.meet(rank_);
  }

 private:
  Device& device_;
  int rank_;
  std::shared_ptr<PostOffice> office_;
  Swap swap_;
};

}  // namespace

std::function<std::unique_ptr<Links>(Device&, int rank)> host_links(const BackendOptions& options) {
  return [office = std::make_shared<PostOffice>(options)](Device& device, int rank) -> std::unique_ptr<Links> {
    return std::make_unique<HostLinks>(device, rank, office);
  };
}

}  // namespace moebius
