#!/usr/bin/env bash
# Usage: examples/pretrain/run.sh
#
# Takes a small model through GLM-5's recipe on the King James Bible, and plots the result: see docs/pretraining-example.md.
# Everything is written to runs/pretrain. GLOAM may name the program, which is otherwise built.
source "$(dirname "$0")/../../scripts/common.sh"

install_packages bible-kjv gnuplot-nox jq
[[ -n ${GLOAM:-} ]] || scripts/build
here=examples/pretrain out=runs/pretrain

gloam() {
  say "gloam $*"
  "${GLOAM:-build/gloam}" "$@"
}

# Usage: score LABEL MODEL [OPTION...]
score() {
  gloam eval --dataset $out/data/held-out.jsonl --json --model "${@:2}" |
    jq -r --arg name "$1" '[$name, .loss] | @tsv' | tee -a $out/held-out.tsv
}

bible -l100000 gen1:1-rev22:21 | "$venv/bin/python" $here/prepare.py $out/data
: >$out/held-out.tsv

cp $here/dense.json $out/data/config.json # beside the tokenizer, which init copies
gloam init --config $out/data/config.json --output-dir $out/new --overwrite
gloam train $here/1-dense.yaml --overwrite
score "dense" $out/dense/final

gloam export --model $out/dense/final --output-dir $out/indexed --overwrite \
  --model-type glm_moe_dsa --index-topk 16 --index-n-heads 4 --index-head-dim 32
score "sparse, random indexers" $out/indexed
gloam train $here/2-warm-up.yaml --overwrite
score "sparse, after warm-up" $out/warm-up/final
gloam train $here/3-sparse.yaml --overwrite
score "sparse, after sparse training" $out/sparse/final

gloam index-search --model $out/sparse/final --dataset $out/data/search.jsonl --search-samples 32 --keep 2 --json \
  >$out/search.json
searched=$(jq -r '.rounds[-1].pattern' $out/search.json)
uniform=$(jq -r '.rounds[-1].uniform_pattern' $out/search.json)
gloam export --model $out/sparse/final --index-pattern "$searched" --output-dir $out/pruned --overwrite
score "searched pattern $searched" $out/pruned
score "uniform pattern $uniform" $out/sparse/final --index-pattern "$uniform"
"$venv/bin/python" $here/score_with_transformers.py $out/pruned $out/data/held-out.jsonl

gloam init --config $here/hybrid.json --output-dir $out/hybrid --overwrite
gloam train $here/runaway.yaml --output-dir $out/unclipped --overwrite
gloam train $here/runaway.yaml --output-dir $out/clipped --overwrite --qk-clip 30

gnuplot -e "out = '$out'" $here/plots.gnuplot
say "The plots are $out/stages.svg and $out/qk-clip.svg"
