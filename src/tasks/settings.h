// What a command was asked to do, after its options have been read and checked.
#pragma once

#include "data/feed.h"
#include "engine/engine.h"
#include "methods/settings.h"
#include "optim/schedule.h"
#include "run/settings.h"

namespace gloam {

// All that `eval` needs, and the start of what `train` does.
struct JobSettings {
  Sources sources;
  ModelSettings model;
  DataSettings data;
  MeshSettings mesh;
  ExecutionSettings execution;
  MethodSettings method{};

  EngineSettings engine() const { return {model, mesh, execution}; }
};

struct TrainSettings {
  JobSettings job;
  TuningSettings tuning;
  OrderSettings order;
  OptimizerSettings optimizer;
  RateSchedule schedule;
  double max_gradient_norm;
  int64_t skipped_steps = 0;  // whose batches are passed over before the first
  bool restarts_schedule = false;
  Json earlier_micro_batches{};  // of the run that is being resumed: see plan/micro_batch_size.h

  EngineSettings engine() const { return {job.model, job.mesh, job.execution, tuning, optimizer, max_gradient_norm}; }
};

}  // namespace gloam
