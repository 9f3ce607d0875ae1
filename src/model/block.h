#pragma once

#include "model/footprint.h"
#include "model/scope.h"

namespace gloam {

// Where a block's selection of keys comes from.
enum class Selector : uint8_t { kNone, kOwnIndexer, kEarlierLayer };

class Router;

// The heads of a block that take a softmax over keys.
struct SoftmaxHeads {
  int64_t count = 0;
  Range own{};  // this tensor-parallel rank's
};

// One half of a decoder layer: what mixes the tokens, or what mixes the channels.
class Block {
 public:
  explicit Block(const Scope& scope) : backend_(&scope.backend()) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // From the normalised state to the block's addition to it, and the selection that later layers may share.
  virtual State forward(const State& input, const MicroBatch& micro_batch, Choices& choices) const = 0;

  // For the user: "a mixture of experts".
  virtual std::string kind() const = 0;

  virtual Selector selector() const { return Selector::kNone; }
  virtual bool has_absorbed_form() const { return false; }
  virtual const Router* router() const { return nullptr; }

  virtual SoftmaxHeads softmax_heads() const { return {}; }
  // Changes this rank's shards so that each of those heads' logits is multiplied by its factor, [heads]. Where a head
  // has keys of its own, its queries take the power `query_share` of the factor, and its keys the rest.
  virtual void scale_logits(const Tensor& /*factors*/, double /*query_share*/) const {}

  virtual Footprint footprint(const MicroBatchShape& micro_batch) const = 0;

 protected:
  const ops::Backend& backend() const { return *backend_; }

 private:
  const ops::Backend* backend_;
};

}  // namespace gloam
