# Lays out rows of "check, what, outcome" and "time, work, seconds, peer, its seconds, target".
BEGIN { FS = "\t"; format = "%-42s %10s  %-18s %10s %9s  %s\n" }
$1 == "check" { printf "%-42s %s\n", $2, $3 }
$1 == "time" && !has_header++ { printf format, "", "ours, us", "peer", "its, us", "speed-up", "target" }
$1 == "time" && simulated { printf format, $2, "-", $4, "-", "-", "ran" }
$1 == "time" && !simulated {
  verdict = $6 == 0 ? "" : $6 ($5 / $3 >= $6 ? ", met" : ", MISSED")
  printf format, $2, sprintf("%.1f", $3 * 1e6), $4, sprintf("%.1f", $5 * 1e6), sprintf("%.2f", $5 / $3), verdict
}
