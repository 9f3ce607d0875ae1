// `verify --server`: whether a running vLLM or SGLang computes what gloam does, and if not, what it leaves out.
#pragma once

#include "tasks/settings.h"

namespace gloam {

struct ServerSettings {
  std::string url;
  std::optional<std::string> served_adapter;
  int64_t samples;
  double tolerance;  // of a mean gap
  double timeout;    // in seconds
};

// Between the server's log-probabilities and gloam's.
struct Gap {
  int64_t tokens;
  double mean;
  double largest;
};

enum class Applied : uint8_t { kFully, kNot, kInPart, kUnclear };

// How much of the effect of some modules' factors shows in the server's log-probabilities: 1 is all of it.
struct AppliedShare {
  std::string modules;
  double share;
  double standard_error;

  Applied verdict() const;
};

// A server may compute a prompt and the tokens that it samples with different code, so each is held to gloam.
struct PhaseFindings {
  std::string phase;  // "prefill" or "decoding"
  Gap base;
  std::optional<Gap> adapted{};
  std::vector<AppliedShare> shares{};  // of the whole adapter, and then of each kind of module
};

struct ServerFindings {
  std::string server;  // "vLLM"
  std::string model;   // as it calls the base
  std::vector<PhaseFindings> phases;
};

ServerFindings check_server(const JobSettings& job_settings, const ServerSettings& settings, World& world);

}  // namespace gloam
