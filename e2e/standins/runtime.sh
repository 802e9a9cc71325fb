#!/bin/sh
# The stand-in for NVIDIA's container runtime: runc, once the GPUs are in a new container's config.
# It is run through a link, whose name tells inject.py which requests to heed.
set -e
case " $* " in
  *" create "*) "$STANDIN_PYTHON" -B "$(dirname "$(realpath "$0")")/inject.py" "$(basename "$0")" "$@" ;;
esac
exec runc "$@"
