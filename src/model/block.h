#pragma once

#include "model/pass.h"

namespace gloam {

// Where a block's selection of keys comes from.
enum class Selector : uint8_t { kNone, kOwnIndexer, kEarlierLayer };

// One half of a decoder layer: what mixes the tokens, or what mixes the channels.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // From the normalised state to the block's addition to it, and the selection that later layers may share.
  virtual State forward(const State& input, const Pass& pass, Choices& choices) const = 0;

  // For the user: "a mixture of experts".
  virtual std::string kind() const = 0;

  virtual Selector selector() const { return Selector::kNone; }
  virtual bool has_absorbed_form() const { return false; }

  // About how many activations the backward pass keeps for each token, over all tensor-parallel ranks.
  virtual int64_t saved_width() const = 0;
};

}  // namespace gloam
