// How a block reads the residual stream, and writes back to it.
#pragma once

#include <functional>

#include "formats/config.h"
#include "model/footprint.h"
#include "model/projection.h"

namespace gloam {

class Connection {
 public:
  using Branch = std::function<Tensor(const Tensor&)>;

  Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  virtual ~Connection() = default;

  virtual Tensor around(const Tensor& stream, const Branch& branch) const = 0;

  // What the backward pass keeps of a token, up to the block's norm.
  virtual double kept_bytes(const MicroBatchShape& micro_batch, int64_t hidden) const = 0;
};

// stream + scale * branch(stream)
class Residual final : public Connection {
 public:
  explicit Residual(double scale = 1) : scale_(scale) {}

  Tensor around(const Tensor& stream, const Branch& branch) const override {
    return at::add(stream, branch(stream), scale_);
  }
  double kept_bytes(const MicroBatchShape& micro_batch, int64_t hidden) const override {
    return micro_batch.bytes_of(hidden);
  }

 private:
  double scale_;
};

// Manifold-constrained hyper-connections. The stream is [rows, streams, hidden]. Each token decides how its streams are
// summed for the block, how the block's output is spread over them, and by which doubly stochastic matrix they mix.
class HyperConnection final : public Connection {
 public:
  // Its tensors are `prefix`_fn, `prefix`_base and `prefix`_scale.
  HyperConnection(const Scope& layer, const std::string& prefix, const Config& config, double norm_epsilon);

  Tensor around(const Tensor& stream, const Branch& branch) const override;
  double kept_bytes(const MicroBatchShape& micro_batch, int64_t hidden) const override;

 private:
  const ops::Backend* backend_;
  int64_t streams_;
  int64_t iterations_;
  double epsilon_;
  double norm_epsilon_;
  Projection* map_ = nullptr;
  const Parameter* offsets_ = nullptr;
  const Parameter* scales_ = nullptr;
};

}  // namespace gloam
