#!/bin/sh
# The stand-in for NVIDIA's container runtime and NRI plug-in: runc, once the GPUs are in a new container's config.
# It is run through a link, whose path tells inject.py the node and the runtime handler.
set -e
case " $* " in
  *" create "*) "$STANDIN_PYTHON" -B "$(dirname "$(realpath "$0")")/inject.py" "$0" "$@" ;;
esac
exec runc "$@"
