// One call of update_weights: it gathers tensors into buckets, and takes them through one of the engine's updates.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "borrowed_tensors.h"
#include "model/checkpoint.h"
#include "model/quantized/waiting_parts.h"
#include "session.h"

namespace moebius::python {

// For one thread, which holds the GIL when it calls. The order is: add, seal(), begin() the first time, write(), and
// then the same for the next bucket. begin() and write() are each followed by wait() until that returns true.
class Update {
 public:
  // `session` must outlive it. It holds copies of at most `staging_bytes`.
  Update(const Session& session, std::optional<std::string> version, std::size_t staging_bytes);
  Update(const Update&) = delete;
  Update& operator=(const Update&) = delete;
  ~Update() { close(); }

  // The tensor must keep its values until the bucket has been written.
  void borrow(const std::string& name, nanobind::handle tensor);
  // Copies the tensor if there is room on the host and the ranks cannot read it where it lies. Otherwise it borrows it,
  // and returns false.
  bool stage(const std::string& name, nanobind::handle tensor);
  // Whether the ranks read tensors in GPU memory without the host.
  [[nodiscard]] bool has_cards() const { return has_cards_; }
  // In place of tensors and seal(). Throws an Error if the folder does not suit the model.
  void open_folder(const std::filesystem::path& folder);
  // Throws an Error if the bucket does not suit the model.
  void seal();

  void begin();
  [[nodiscard]] bool has_begun() const { return id_.has_value(); }
  void write(bool commit);
  // Whether the engine has done it within that time. Throws if it has refused or failed.
  bool wait(double seconds);

  // Abandons the update unless it has been committed, and waits for a write that is under way.
  void close();

 private:
  void compare_lone_head();

  const Session& session_;
  const std::optional<std::string> version_;
  const bool has_cards_;
  const std::size_t staging_bytes_;
  std::unique_ptr<std::byte[]> staging_;  // NOLINT(*-avoid-c-arrays): a vector would touch all its pages
  std::size_t staged_bytes_ = 0;

  std::unique_ptr<BorrowedTensors> gathered_ = std::make_unique<BorrowedTensors>(has_cards_);
  std::vector<Array> borrowed_;
  std::shared_ptr<const Checkpoint> sealed_;
  std::set<std::string> names_;  // in all the buckets sealed so far
  TiedHead tied_;
  WaitingParts waiting_;

  std::optional<UpdateId> id_;
  Outcome outcome_;
  bool has_written_ = false;
};

}  // namespace moebius::python
