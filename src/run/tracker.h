// An experiment tracker, such as wandb, whose client runs in a process of its own: python/gloam_worker/trackers. A run
// never waits for it until its end, and a tracker that fails gets one warning and is then left alone.
#pragma once

#include <sys/types.h>

#include "base/clock.h"
#include "base/json.h"

namespace gloam {

enum class Outcome : uint8_t { kFinished, kStopped, kFailed };

class Tracker {
 public:
  // `opening` is the first line of that package's protocol, which has the `folder` for the client's files.
  Tracker(std::string name, const Json& opening);
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  ~Tracker();

  void add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);
  // Tells the client that the run is over. From then on it has some time to hand on what it has.
  void end(Outcome outcome);
  void await_close();

 private:
  void start(const fs::path& folder);
  // Sends and receives what it can without waiting.
  void exchange();
  void show(const std::string& line);
  void give_up(const std::string& reason);
  void on_end();
  int stop();  // returns the status of its process

  std::string name_;
  fs::path log_;
  pid_t child_ = -1;
  int channel_ = -1;
  std::string unsent_;
  std::string unread_;
  std::optional<Outcome> outcome_;
  Stopwatch since_end_;
};

}  // namespace gloam
