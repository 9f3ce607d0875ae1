// A model learns the habits of its conversations: the tokens that end a turn, the template's variables, and whether it
// reasons before it answers. Its saved files must say so, or it would be prompted and stopped in another way.
#pragma once

#include <set>
#include <span>
#include <unordered_map>

#include "weights/sources.h"

namespace gloam {

// `options` are the worker's, and `manners` are the dataset's: see python/gloam_worker/habits.py.
TextFiles text_as_taught(const Folders& folders, const Json& options, const Json& manners, TextWorker& worker);

// Other trainers save an adapter's template and tokenizer, but do not make its generation stop where they end a turn.
TextFiles text_as_merged(const Folders& folders, TextWorker& worker);

// The manners of what an engine's steps have taught. Its caller trains on tokens, and may have had them made long
// before, so a conversation is known again by its tokens.
class TaughtManners {
 public:
  // These tokens spell a conversation of that manner.
  void remember(std::span<const int32_t> ids, const Json& manner);

  // They count from the next `step`, unless they are discarded first.
  void backward(std::span<const int32_t> ids);
  void discard() { pending_ = Json::array(); }
  void step();

  const Json& manners() const { return taught_; }
  void restore(const Json& manners);

 private:
  std::set<Json> distinct_;
  std::unordered_map<uint64_t, const Json*> by_tokens_;  // by their hash, into `distinct_`
  // Each is a list of one manner that joins them all, or empty.
  Json pending_ = Json::array();
  Json taught_ = Json::array();
};

}  // namespace gloam
