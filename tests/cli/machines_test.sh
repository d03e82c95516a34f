#!/usr/bin/env bash
# machines_test.sh BIN_DIR, under tests/on-machines 2
source "$(dirname "$0")/checks.sh"
export bin=$1
trained_by() { "$bin/shardwise" run -n "$1" -- "$bin/minimal" | sort -u; }
export SHARDWISE_LOG=info

# on_both WHAT STATUS PATTERN SCRIPT runs a script on each machine, whose number is its $0.
on_both() {
  (failures=0; expect "$1, on machine 1" "$2" "$3" nsenter --net=/run/netns/m1 bash -c "$4" 1 && finish) &
  expect "$1, on machine 0" "$2" "$3" nsenter --net=/run/netns/m0 bash -c "$4" 0
  wait $! || failures=$((failures + 1))
}

run='"$bin/shardwise" run -n $((2 - $0)) --machines 2 --machine $0 --master m0:29500'
on_both "shardwise run spans machines" 0 "$(trained_by 3)" "$run -- \"\$bin/minimal\""
wire=$("$bin/shardwise" info | grep -q 'ucx  *host buffers' && echo ucx || echo tcp)
grep -q "rank 1 of 3 .* over $wire, with 2 on its machine" <<<"$output" || fail "needs no MPI"
on_both "reports one failure on all machines" 5 'rank 2 exited with status 5' \
  "$run -- sh -c '[ \$RANK = 2 ] && exit 5; exec sleep 1000'"
on_both "notices that another machine's launcher was killed" '[1-9]*' '^$|launcher of machine 1' \
  "$run -- sh -c '[ \$RANK = 2 ] && kill -9 \$PPID; exec sleep 1000' 2>&1 | grep -v watched; exit 1"

on_both "variables set by hand are enough" 0 'w = 0\.50' \
  'RANK=$0 WORLD_SIZE=2 MASTER_ADDR=10.9.0.10 MASTER_PORT=29500 "$bin/minimal"'
on_both "so are those of srun" 0 'w = 0\.50' \
  'SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=$0 \
   SLURM_LOCALID=0 SLURM_STEP_NODELIST="m[0-1]" "$bin/minimal"'
on_both "explains an address that the others cannot reach" 1 'SHARDWISE_INTERFACE|rank 1' \
  'SHARDWISE_INTERFACE=lo RANK=$0 WORLD_SIZE=2 MASTER_ADDR=m0 MASTER_PORT=29500 "$bin/minimal"'

if [ "$wire" = ucx ]; then
  by_hand='RANK=$0 WORLD_SIZE=2 MASTER_ADDR=m0 MASTER_PORT=29500 "$bin/minimal"'
  on_both "does without UCX if it fails on one machine" 0 'over tcp' \
    '[ $0 = 0 ] || export UCX_NET_DEVICES=absent;'"$by_hand"
  on_both "or says why, if UCX was asked for" 1 'on rank 1, UCX cannot start: .*absent' \
    '[ $0 = 0 ] || export UCX_NET_DEVICES=absent; SHARDWISE_TRANSPORT=ucx '"$by_hand"
  on_both "does without a UCX that reaches no other machine" 0 'over tcp' "UCX_TLS=self,sm $by_hand"
  on_both "gives UCX the interface that is named" 0 'over ucx' \
    "UCX_NET_DEVICES=absent SHARDWISE_INTERFACE=eth0 $by_hand"
  on_both "keeps a job with a secret off UCX" 0 'does not use UCX: SHARDWISE_TOKEN is set' \
    "SHARDWISE_TOKEN=secret $by_hand"
  on_both "unless it asks" 0 'over ucx' "SHARDWISE_TOKEN=secret SHARDWISE_TRANSPORT=ucx $by_hand"
fi

on_both "says at once that a node's name is no host name" 1 'not a known host name.*MASTER_ADDR' \
  'SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=$0 \
   SLURM_STEP_NODELIST="node[0-1]" "$bin/minimal"'

# Each machine gets a first interface that leads nowhere, and an IPv6 address on the real one.
for i in 0 1; do
  ip -n m$i link add dead index 50 type bridge && ip -n m$i address add 10.8.0.$((10 + i))/24 dev dead &&
    ip -n m$i link set dead up || fail "makes a second interface"
  ip -n m$i address add fd77::$((1 + i))/64 dev eth0 nodad || has_no_ipv6=1
done
printf '127.0.1.1 head\n10.8.0.10 twice\n10.9.0.10 twice\n' >"$work/hosts0"
printf '10.9.0.10 head\n10.8.0.10 twice\n10.9.0.10 twice\n' >"$work/hosts1"
export work
with_own_hosts() {
  unshare -mu sh -c 'mount --bind "$work/hosts$0" /etc/hosts && hostname $(test $0 = 0 && echo head || echo tail) &&
    exec "$@"' "$@"
}
export -f with_own_hosts
for master in head twice $([ -n "${has_no_ipv6-}" ] || echo '[fd77::1]'); do
  export master
  on_both "starts at the master $master" 0 'w = 0\.50' \
    'RANK=$0 WORLD_SIZE=2 MASTER_ADDR="$master" MASTER_PORT=29500 with_own_hosts $0 "$bin/minimal"'
  on_both "so does shardwise run at $master" 0 'w = 0\.50' 'with_own_hosts $0 "$bin/shardwise" run -n 1 \
    --machines 2 --machine $0 --master "$master:29500" -- "$bin/minimal"'
done

# Only the second address of each interface leads to the other machine.
for i in 0 1; do
  ip -n m$i address del 10.9.0.$((10 + i))/24 dev eth0 &&
    ip -n m$i address add 10.7.$i.1/24 dev eth0 &&
    ip -n m$i address add 10.9.0.$((10 + i))/24 dev eth0 || fail "adds an address"
done
on_both "starts at an interface's second address" 0 'w = 0\.50' \
  'RANK=$0 WORLD_SIZE=2 MASTER_ADDR=m0 MASTER_PORT=29500 "$bin/minimal"'
for i in 0 1; do ip -n m$i address del 10.7.$i.1/24 dev eth0; done

# torchrun keeps MASTER_PORT for its store. TORCHRUN may name the real one.
if [ -n "${TORCHRUN-}" ]; then
  on_both "runs under torchrun" 0 "$(trained_by 4)" '"$TORCHRUN" --nnodes 2 --node-rank $0 \
    --nproc-per-node 2 --master-addr m0 --master-port 29501 --no-python "$bin/minimal"'
else
  nsenter --net=/run/netns/m0 python3 "$(dirname "$0")/tcp_store.py" m0 29501 >"$work/store" &
  store=$!
  eventually "the store starts" test -s "$work/store"
  for again in 1 2; do
    on_both "meets in torchrun's store, time $again" 0 'w = 0\.50' 'TORCHELASTIC_USE_AGENT_STORE=True \
      RANK=$0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=m0 MASTER_PORT=29501 "$bin/minimal"'
  done
  kill $store
fi
finish
