#pragma once

#include <functional>
#include <string>

#include "parallel/placement.h"

namespace gloam {

// What a tensor is for, which decides whether a tuner trains it.
enum class Role : uint8_t { kModel, kIndexer, kRouterBias, kAdapter };

// Which of an adapter's two matrices a parameter is.
enum class LoraFactor : uint8_t { kNone, kA, kB };

// The values of a new tensor.
struct Initial {
  enum Kind : uint8_t { kConstant, kNormal, kUniform };
  Kind kind;
  double value;  // the constant, the standard deviation or the half-width
  double mean = 0;
};

// For a matrix whose rows are a block for each head: the parts of a block that do different jobs.
struct Bands {
  struct Band {
    std::string name;
    Range rows;
  };
  int64_t block = 0;
  std::vector<Band> parts{};
};

// Every rank declares every parameter, in the same order, and holds values for those that are placed on it.
struct Parameter {
  std::string name;  // in the checkpoint
  Shape shape;       // of the whole tensor
  Role role;
  Initial initial;
  Placement placement;
  int64_t unit;  // the model's unit that uses it: see model/model.h
  bool tied;     // the last unit uses it too
  bool routed;   // it belongs to a routed expert, which a step may leave idle
  bool in_mtp_block;
  std::string bank{};  // if routed: its name with a star for the expert's number, which the layer's other experts share
  LoraFactor factor = LoraFactor::kNone;
  const Parameter* partner = nullptr;  // for a factor A, its B
  bool scales_logits = false;          // QK-Clip changes it
  Bands bands{};
  bool is_layer_matrix = false;  // a layer's projection or an adapter's factor, and not a router, table or head
  Shape head_matrices{};         // for an up-projection of MLA: the heights of the matrices that each head has in it
  bool unit_columns = false;     // NoRA: it is used with each column scaled to length 1
  bool trainable = false;
  bool balanced = false;   // a router's bias that follows the experts' loads, and no gradient
  bool offloaded = false;  // it is frozen, and stays on the host: see engine/weight_stream.h

  // The slice that layers compute with. Frozen, it is a view of the mapped file or a copy on the GPU; trainable, it is
  // a float32 leaf. Offloaded or under Sharding::kWeights, it has data only while its unit runs.
  Stored working{};
  Stored on_host{};   // if offloaded: the slice, in the mapped file
  Tensor shard{};     // the rows that this rank updates. Unless the weights are sharded, a view of `working`, and for
                      // nibbles all of it.
  Tensor gradient{};  // of `shard`, summed over all ranks

  // On a GPU, one more Parameter holds the matrices of a bank's experts, by rows: see model/bank.h. Layers, replicas
  // and optimizers see only that stack. A member's values are views of it, and only the stack has a `gradient`.
  Parameter* stack = nullptr;
  std::vector<Parameter*> members{};
  // An offloaded stack is told each member's number of rows before they are multiplied.
  std::function<void(const std::vector<int64_t>& counts)> demand{};

  // This member's part of a tensor that is shaped like its stack's shard.
  Tensor part_of(const Tensor& of_stack) const;
  Tensor shard_gradient() const { return stack != nullptr ? part_of(stack->gradient) : gradient; }

  bool changes() const { return trainable || balanced; }

  // Takes this rank's part of the whole tensor. Whether it changes must be settled by then.
  void assign(const Stored& whole);

  // With unit columns, if that is how it is used. Its replicas must then call this together.
  Tensor shard_as_used() const;

  // The whole tensor, new. It depends on the seed and the name alone, and so not on the layout.
  Tensor initial_values(uint64_t seed) const;
};

// With each stack in place of its members.
std::vector<Parameter*> as_stacked(const std::vector<Parameter*>& parameters);

// Of an adapter's A, or of a batch of them. If the ranks of `sharers` each hold some of its rows, it is not
// differentiable.
Tensor with_unit_columns(const Tensor& matrix, const Group& sharers = {});

// The name with each number replaced by a star: "model.layers.*.mlp.experts.*.up_proj.weight".
std::string kind_of(const std::string& name);

// The rows of `part` that lie in a band, if its first row is row `first_row` of the whole matrix.
Tensor band_rows(const Tensor& part, int64_t first_row, int64_t block, Range band);

}  // namespace gloam
