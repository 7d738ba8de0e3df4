// The connections of one thread, and which of them must go when they are too many or hold too much.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <unordered_map>
#include <vector>

namespace moebius {

template <typename Connection>
class Registry {
 public:
  Registry(std::size_t max_connections, std::size_t max_backlog_bytes)
      : max_connections_(max_connections), max_backlog_bytes_(max_backlog_bytes) {}

  // A connection is idle unless it is owed a reply. Marking it so sends it to the back of the line.
  void mark_idle(Connection* connection) {
    Entry& entry = entries_.try_emplace(connection, idle_.end(), behind_.end()).first->second;
    leave(idle_, entry.idle_place);
    entry.idle_place = idle_.insert(idle_.end(), connection);
  }

  void mark_busy(Connection* connection) { leave(idle_, entries_.at(connection).idle_place); }

  void set_backlog(Connection* connection, std::size_t bytes) {
    Entry& entry = entries_.at(connection);
    backlog_bytes_ = backlog_bytes_ - entry.backlog_bytes + bytes;
    if (bytes == 0) {
      leave(behind_, entry.behind_place);
    } else if (entry.backlog_bytes == 0) {
      entry.behind_place = behind_.insert(behind_.end(), connection);
    }
    entry.backlog_bytes = bytes;
  }

  void remove(Connection* connection) {
    mark_busy(connection);
    set_backlog(connection, 0);
    entries_.erase(connection);
  }

  [[nodiscard]] std::vector<Connection*> all() const {
    std::vector<Connection*> connections(entries_.size());
    std::ranges::transform(entries_, connections.begin(), [](const auto& entry) { return entry.first; });
    return connections;
  }

  // Whether as many are owed a reply as may be.
  [[nodiscard]] bool is_full() const { return entries_.size() - idle_.size() >= max_connections_; }

  // The one idle for longest, if there are too many. A few may always stay, so that a full server still hears probes.
  [[nodiscard]] Connection* surplus_idler() const {
    return entries_.size() > max_connections_ && idle_.size() > kSpareConnections ? idle_.front() : nullptr;
  }

  // The one behind for longest, if all the backlogs are too much. One alone may stay, since a reply can be that large.
  [[nodiscard]] Connection* surplus_laggard() const {
    return backlog_bytes_ > max_backlog_bytes_ && behind_.size() > 1 ? behind_.front() : nullptr;
  }

 private:
  static constexpr std::size_t kSpareConnections = 16;

  using Line = std::list<Connection*>;
  // A place is the line's end while the connection is not in it.
  struct Entry {
    Line::iterator idle_place;
    Line::iterator behind_place;
    std::size_t backlog_bytes = 0;
  };

  static void leave(Line& line, Line::iterator& place) {
    if (place != line.end()) {
      line.erase(place);
      place = line.end();
    }
  }

  std::size_t max_connections_;
  std::size_t max_backlog_bytes_;
  std::unordered_map<Connection*, Entry> entries_;
  Line idle_;
  Line behind_;
  std::size_t backlog_bytes_ = 0;
};

}  // namespace moebius
