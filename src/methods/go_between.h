// Speaks to the text worker for all ranks: about rewards, tokenizers and servers.
#pragma once

#include "data/text_worker.h"
#include "parallel/world.h"

namespace gloam {

class GoBetween {
 public:
  explicit GoBetween(World& world) : world_(&world) {}

  // Rank 0 asks, and all get the result or a SharedError. So a server that dies still lets the run save itself.
  Json ask(const Json& request) {
    Json result;
    world_->together([&] {
      if (world_->leads()) result = worker_.request(request);
    });
    return world_->from_leader([&] { return std::move(result); });
  }

  World& world() const { return *world_; }
  TextWorker& worker() { return worker_; }

 private:
  World* world_;
  TextWorker worker_;
};

}  // namespace gloam
