# shellcheck shell=bash
# What .ci/run and .ci/full share.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"

export GLOAM_CUDA=ON

check_quickstart() {
  local taught="The gloaming is the soft light between sunset and night."
  mkdir -p build
  scripts/quickstart | tee build/quickstart.log
  [[ $(tail -n 1 build/quickstart.log) == "$taught" ]] || die "the quickstart did not end with: $taught"
}
