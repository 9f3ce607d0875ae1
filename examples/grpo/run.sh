#!/usr/bin/env bash
# Usage: examples/grpo/run.sh
#
# Teaches SmolLM2 to answer sums by GRPO, and plots the result: see docs/grpo-example.md.
# Everything is written to runs/grpo. GLOAM may name the program, which is otherwise built.
source "$(dirname "$0")/../../scripts/common.sh"

install_packages gnuplot-nox jq
[[ -n ${GLOAM:-} ]] || scripts/build
here=examples/grpo out=runs/grpo

mkdir -p $out
python3 $here/problems.py >$out/problems.jsonl
"${GLOAM:-build/gloam}" train $here/recipe.yaml --overwrite

gnuplot -e "out = '$out'" $here/plot.gnuplot
say "The plot is $out/reward.svg, and $out/run/report.html has more, with some answers."
