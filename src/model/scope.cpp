#include "model/scope.h"

#include "model/registry.h"

namespace gloam {

Range units_of_stage(int64_t layers, const Group& pipeline) {
  Range units = pipeline.share(layers).shifted(1);
  if (pipeline.rank() == 0) --units.begin;
  if (pipeline.rank() == pipeline.size() - 1) ++units.end;
  return units;
}

Scope::Scope(Registry& registry, const Mesh& mesh, int64_t layers, bool with_mtp, double initial_deviation)
    : registry_(&registry), mesh_(&mesh), layers_(layers), with_mtp_(with_mtp), initial_deviation_(initial_deviation) {}

DropoutTokens& Scope::dropout_tokens() const { return registry_->dropout_tokens; }

const ops::Backend& Scope::backend() const { return registry_->backend; }

Scope Scope::child(const std::string& name) const {
  Scope scope = renamed(path_.empty() ? name : concat(path_, ".", name));
  if (routed_) scope.bank_path_ = concat(bank_path_, ".", name);
  return scope;
}

Scope Scope::renamed(const std::string& path) const {
  Scope scope = *this;
  scope.path_ = path;
  return scope;
}

Scope Scope::in_unit(int64_t unit) const {
  Scope scope = *this;
  scope.unit_ = unit;
  return scope;
}

Scope Scope::with_role(Role role) const {
  Scope scope = *this;
  scope.role_ = role;
  return scope;
}

Scope Scope::as_expert(int64_t expert, int64_t experts) const {
  Scope scope = child(std::to_string(expert));
  scope.routed_ = true;
  scope.bank_path_ = path_ + ".*";
  scope.expert_ = expert;
  scope.held_experts_ = mesh_->expert.share(experts);
  return scope;
}

Scope Scope::tied() const {
  Scope scope = *this;
  scope.tied_ = true;
  return scope;
}

Scope Scope::in_mtp_block() const {
  Scope scope = *this;
  scope.in_mtp_block_ = true;
  return scope;
}

bool Scope::held() const {
  const Range units = units_of_stage(layers_, mesh_->pipeline);
  return held_experts_.contains(expert_) && (units.contains(unit_) || (tied_ && units.contains(layers_ + 1)));
}

Placement Scope::place(const std::string& name, const Shape& shape, Split split) const {
  Placement placement{.held = held(),
                      .slice = Box::whole(shape),
                      .replicas = routed_ ? &mesh_->expert_replicas : &mesh_->stage,
                      .place_in_stack = expert_ - held_experts_.begin,
                      .stack_size = held_experts_.size()};
  if (split.dimension != Split::kNone) {
    const int64_t granules = shape[split.dimension] / split.granule;
    require(granules >= mesh_->tensor.size(), "--tensor-parallel ", mesh_->tensor.size(), " is more than the ",
            granules, split.granule > 1 ? " heads" : " channels", " that ", name, " can be cut into.");
    placement.granules = granules;
    placement.slice.ranges[split.dimension] = mesh_->tensor.share(granules).scaled(split.granule);
    placement.replicas = tied_ ? &mesh_->tied_replicas : &mesh_->slice_replicas;
  }
  if (mesh_->settings.zero > 0 && !placement.replicas->alone()) {
    // A tied weight's two units run at different times, perhaps on different stages, so it is never gathered for one.
    placement.sharding = mesh_->settings.zero == 3 && !tied_ ? Sharding::kWeights : Sharding::kOptimizerState;
  }
  return placement;
}

Parameter& Scope::parameter(const std::string& name, const Shape& shape, Initial initial, Split split) const {
  constexpr size_t kMostParameters = 2'000'000;
  require(registry_->parameters.size() < kMostParameters, "the config describes more than ", kMostParameters,
          " tensors.");
  const Scope own = child(name);
  return registry_->parameters.emplace_back(Parameter{.name = own.path_,
                                                      .shape = shape,
                                                      .role = role_,
                                                      .initial = initial,
                                                      .placement = place(own.path_, shape, split),
                                                      .unit = unit_,
                                                      .tied = tied_,
                                                      .routed = routed_,
                                                      .in_mtp_block = in_mtp_block_,
                                                      .bank = own.bank_path_});
}

Parameter& Scope::matrix(int64_t outer, int64_t inner, Split split) const {
  return parameter("weight", {outer, inner}, {Initial::kNormal, initial_deviation_}, split);
}

Projection& Scope::projection(const std::string& name, int64_t outer, int64_t inner, Split split, bool bias) const {
  const Scope module = child(name);
  Parameter& weight = module.matrix(outer, inner, split);
  const Split bias_split = split.dimension == 0 ? split : Split{};
  return registry_->projections.emplace_back(
      module, split, weight, bias ? &module.parameter("bias", {outer}, {Initial::kConstant, 0}, bias_split) : nullptr);
}

Projection& Scope::projection(const std::string& name, Parameter& weight, Split split) const {
  return registry_->projections.emplace_back(child(name), split, weight, nullptr);
}

Bank& Scope::bank() const { return registry_->banks.emplace_back(); }

void Scope::carry(const std::string& name) const { registry_->carried.insert(child(name).path_); }

}  // namespace gloam
