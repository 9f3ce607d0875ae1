// Declaring a model's tensors. A scope knows its path in the checkpoint and its place on the mesh, so a layer states
// only its names and shapes, and how tensor parallel may cut them.
#pragma once

#include <deque>

#include "model/dropout.h"
#include "model/parameter.h"
#include "ops/backend.h"
#include "parallel/mesh.h"

namespace gloam {

// How tensor parallel cuts a tensor: along one dimension, in whole granules such as heads.
struct Split {
  static constexpr int64_t kNone = -1;
  int64_t dimension = kNone;
  int64_t granule = 1;

  static Split rows(int64_t granule = 1) { return {0, granule}; }
  static Split columns(int64_t granule = 1) { return {1, granule}; }
};

class Bank;
class Projection;
struct Registry;

class Scope {
 public:
  // The root, for a model of so many decoder layers, and perhaps an MTP block.
  Scope(Registry& registry, const Mesh& mesh, int64_t layers, bool with_mtp, double initial_deviation);

  Scope child(const std::string& name) const;
  Scope in_unit(int64_t unit) const;
  Scope with_role(Role role) const;
  Scope as_expert(int64_t expert, int64_t experts) const;
  Scope tied() const;
  Scope in_mtp_block() const;

  // The same place on the mesh, under another name altogether.
  Scope renamed(const std::string& path) const;

  const std::string& path() const { return path_; }
  // For a routed expert, the path with a star for its number.
  const std::string& bank_path() const { return bank_path_; }
  const ops::Backend& backend() const;
  DropoutTokens& dropout_tokens() const;
  const Mesh& mesh() const { return *mesh_; }
  int64_t layers() const { return layers_; }
  bool with_mtp() const { return with_mtp_; }
  Role role() const { return role_; }
  bool routed() const { return routed_; }
  bool held() const;

  Parameter& parameter(const std::string& name, const Shape& shape, Initial initial, Split split = {}) const;
  Parameter& matrix(int64_t outer, int64_t inner, Split split = {}) const;

  // A module `name` with a "weight", and perhaps a "bias".
  Projection& projection(const std::string& name, int64_t outer, int64_t inner, Split split = {},
                         bool bias = false) const;
  // One that uses a weight declared elsewhere.
  Projection& projection(const std::string& name, Parameter& weight, Split split) const;

  Bank& bank() const;

  // Tensors below `name` may be in the checkpoint. They are not used, and are saved as they came.
  void carry(const std::string& name) const;

 private:
  Placement place(const std::string& name, const Shape& shape, Split split) const;

  Registry* registry_;
  const Mesh* mesh_;
  int64_t layers_;
  bool with_mtp_;
  double initial_deviation_;
  std::string path_;
  std::string bank_path_;
  int64_t unit_ = 0;
  Role role_ = Role::kModel;
  bool tied_ = false;
  bool routed_ = false;
  bool in_mtp_block_ = false;
  int64_t expert_ = 0;
  Range held_experts_{0, 1};
};

// The units of a pipeline stage. Unit 0 is the embedding, unit i + 1 is decoder layer i, and the last is the head.
Range units_of_stage(int64_t layers, const Group& pipeline);

}  // namespace gloam
