#!/bin/bash
# Two servers, each sized to 80% of one device, swapped by hand as people do with vLLM.
# Usage: swap_race.sh MODEL_A PORT_A MODEL_B PORT_B ROUNDS [FLAG]...
# It prints each answer and then "done", and leaves both servers running.
set -eu
model_a=$1 a=$2 model_b=$3 b=$4 rounds=$5
shift 5

start() {
  hotseat-engine serve "$1" --served-model-name m --port "$2" --enable-sleep-mode \
    --kv-offloading-size 0.001 --gpu-memory-utilization 0.8 "${@:3}" >&2 &
  # Without -f, the 503 of a server that is still loading passes.
  until curl -s "http://127.0.0.1:$2/health" >&2; do kill -0 $!; sleep 0.2; done
}

# One curl makes two calls in turn, since its start takes longer than they do.
put_to_sleep() {
  local said
  said=$(curl --fail-early -fsS -X POST "http://127.0.0.1:$1/sleep" -d '{"level": 1}' \
    --next -fsS "http://127.0.0.1:$1/is_sleeping")
  [[ $said == *true* ]]
}

wake_and_ask() {
  curl --fail-early -fsS -X POST "http://127.0.0.1:$1/wake_up" \
    --next -fsS -w '\n' "http://127.0.0.1:$1/v1/completions" -H 'Content-Type: application/json' \
    -d '{"model": "m", "prompt": "Who has the device?", "temperature": 0, "max_tokens": 3}'
}

start "$model_a" "$a" "$@"
put_to_sleep "$a"
start "$model_b" "$b" "$@"
put_to_sleep "$b"
curl -fsS -X POST "http://127.0.0.1:$b/wake_up"

for _ in $(seq "$rounds"); do
  put_to_sleep "$b"
  wake_and_ask "$a"

  wake_and_ask "$b" &
  waking=$!
  # Once the wake is known to wait, the order of the two calls is no matter of luck.
  until [[ $(curl -s "http://127.0.0.1:$b/health") == *"is free"* ]]; do kill -0 $waking; done
  put_to_sleep "$a"
  wait $waking
done
echo done
wait
