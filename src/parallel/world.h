// All the ranks of a run.
#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "base/error.h"
#include "base/json.h"
#include "parallel/group.h"
#include "parallel/launch.h"

namespace gloam {

// A failure that every rank meets at the same point, so that they can still work together afterwards.
class SharedError : public Error {
 public:
  using Error::Error;
};

class World {
 public:
  // One rank, by itself.
  World();
  // Returns once all ranks have joined. An exchange that takes longer than `timeout_seconds` fails.
  World(Launch launch, double timeout_seconds);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  const Group& all() const { return all_; }
  int64_t rank() const { return all_.rank(); }
  int64_t size() const { return all_.size(); }
  bool leads() const { return rank() == 0; }
  int64_t machine_leader() const { return machine_leader_; }
  bool leads_machine() const { return rank() == machine_leader_; }
  int64_t rank_on_machine() const { return rank_on_machine_; }
  int64_t ranks_on_machine() const { return ranks_on_machine_; }

  // Gives each rank a GPU of its machine. It comes before any group is asked for. Unless `required`, a GPU that cannot
  // be used leaves the run on the CPU, with a warning.
  void open_gpus(bool required = true);

  // The group of `members`, which are ascending and include this rank. They all ask for their groups in one order.
  Group group_of(const std::vector<int64_t>& members);

  // A barrier with no time-out, for after slow work such as a download or a save. It still ends if a rank dies.
  void meet();

  // Every rank runs `work`, which has no exchange in it, and then they meet. If it fails on any of them, all throw a
  // SharedError with the lowest one's message.
  void together(const std::function<void()>& work);

  // Rank 0 runs `work` while the others wait, and all get its result.
  Json from_leader(const std::function<Json()>& work);

  // Runs `work` on one rank of each machine, and then on the others, which find in a cache what the first one fetched.
  void machine_leaders_first(const std::function<void()>& work);

  // Fails, naming a key, unless every rank has the same facts.
  void require_agreement(const Json& facts) const;

  // The end of a run that went well.
  void leave();

  // The end of one that did not: reports the run's first failure once, and ends this process. Not for a lone rank.
  [[noreturn]] void abort(const std::exception& error, int status);

 private:
  struct Connection;

  std::unique_ptr<Connection> connection_;
  Group all_;
  int64_t machine_leader_ = 0;
  int64_t ranks_on_machine_ = 1;
  int64_t rank_on_machine_ = 0;
};

// The text of an exception, without the stack trace that torch appends to its own.
std::string message_of(const std::exception& error);

}  // namespace gloam
