# Draws the run in the folder `out`, and writes the plot there.
metric(key) = sprintf("< jq -r 'select(.%s) | [.step, .%s] | @tsv' %s/run/metrics.jsonl", key, key, out)

set datafile separator tab
set style data lines
set border 3
set tics nomirror
set linetype 1 linecolor "#0072b2" linewidth 1
set linetype 2 linecolor "#d55e00" linewidth 2 pointtype 7 pointsize 0.6
set xlabel "step"

set terminal svg size 900,320 font "sans-serif,13" background "white"
set output out."/reward.svg"
set multiplot layout 1,2
set yrange [0:1]
set key bottom right
set title "Share of right answers"
plot metric("reward") title "training", metric("eval_reward") with linespoints title "held-out"
set title "Share of answers cut at the limit"
plot metric("cut_share") notitle, metric("eval_cut_share") with linespoints notitle
unset multiplot
